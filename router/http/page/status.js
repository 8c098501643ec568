// Renders /status once a second. All text goes in as text nodes, never as markup.

const STAGES = ["queue", "prefill", "transfer", "decode"];
const SECONDS_PER_COLUMN = 3;
const $ = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const titled = (node, title) => Object.assign(node, { title });
const sum = (values) => values.reduce((total, value) => total + value, 0);
const formatCount = (value) => Math.round(value).toLocaleString("en");
const formatPercent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;

function formatBytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  const scaled = value / 1024 ** power;
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${scaled.toFixed(power && scaled < 100 ? 1 : 0)} ${unit}`;
}

function formatDuration(seconds) {
  if (seconds < 1) return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 30 ? 1 : 0)} s`;
  return seconds < 7200 ? `${formatCount(seconds / 60)} min` : `${formatCount(seconds / 3600)} h`;
}

function segment(className, dimension, share) {
  const node = element("i", className);
  node.style[dimension] = `${100 * share}%`;
  return node;
}

// `parts` are [class, amount], laid end to end on a scale that ends at `total`.
function bar(parts, total) {
  const shown = parts.filter(([, amount]) => amount > 0);
  const segments = shown.map(([name, size]) => segment(name, "width", size / total));
  return element("div", "bar", ...segments);
}

// Sums amounts per second into the columns of a chart.
function columns(perSecond) {
  const sums = [];
  for (let start = 0; start < perSecond.length; start += SECONDS_PER_COLUMN) {
    sums.push(sum(perSecond.slice(start, start + SECONDS_PER_COLUMN)));
  }
  return sums;
}

function figureCard(tone, label, value, note, heights, top = Math.max(1, ...heights)) {
  const chart = element("div", "chart", ...heights.map((h) => segment("", "height", h / top)));
  return element("div", `card figure ${tone}`,
    element("span", "faint", label),
    element("strong", "", value),
    element("span", "faint", note),
    titled(chart, "The last two minutes"));
}

function figureCards({ totals, rates, history }) {
  const prompts = columns(history.prompt_tokens);
  const hits = columns(history.cached_tokens);
  const hitRate = totals.cached_tokens / (totals.prompt_tokens || 1);
  return [
    figureCard("prefill", "Prompt tokens", `${formatCount(rates.prompt_tokens)} /s`,
      `${formatCount(totals.prompt_tokens)} in all · ${formatCount(totals.waiting)} waiting`,
      prompts),
    figureCard("good", "Prefix hit rate", formatPercent(hitRate),
      `${formatCount(totals.cached_tokens)} tokens not computed`,
      hits.map((hit, index) => hit / (prompts[index] || 1)), 1),
    figureCard("transfer", "KV transfer", `${formatBytes(rates.transfer_bytes)}/s`,
      `${formatBytes(totals.transfer_bytes)} in all`, columns(history.transfer_bytes)),
    figureCard("decode", "Generated tokens", `${formatCount(rates.completion_tokens)} /s`,
      `${formatCount(totals.completion_tokens)} in all · ${formatCount(totals.running)} running`,
      columns(history.completion_tokens)),
  ];
}

// All groups share one page pool, so each bar is on the scale of the whole cache.
function groupRow(group, cacheBytes) {
  const used = group.pages_in_use * group.page_bytes;
  const cached = group.pages_cached * group.page_bytes;
  const host = group.host_pages * group.page_bytes;
  const layers = `${group.layers} ${group.layers === 1 ? "layer" : "layers"}`;
  return element("div", "group",
    element("span", "", group.name, " ", element("span", "faint", layers)),
    element("span", "faint", `${formatBytes(used)} in use · ${formatBytes(cached)} cached`),
    bar([["used", used], ["cached", cached]], Math.max(cacheBytes, used + cached)),
    element("span", "faint", host ? `${formatBytes(host)} in the host tier` : ""));
}

function tierRow(tier) {
  const size = `${formatBytes(tier.used_bytes)} of ${formatBytes(tier.capacity_bytes)}`;
  const hits = `${formatCount(tier.hit_tokens)} tokens hit`;
  return element("div", "tier",
    element("span", "", tier.name, " ", element("span", "faint", size)),
    element("span", "faint", `${hits} · ${formatBytes(tier.evicted_bytes)} evicted`),
    bar([["cached", tier.used_bytes]], Math.max(tier.capacity_bytes, tier.used_bytes)));
}

function describeLayout(layout) {
  const experts = layout.expert_parallel ? " · expert parallel" : "";
  const cache = `${layout.kv_dtype} cache in blocks of ${layout.block_size}`;
  return `tp ${layout.tp} · pp ${layout.pp} · dcp ${layout.dcp}${experts} · ${cache}`;
}

// One badge for each library call. Its tooltip has every shape that the start-up check tried.
function libraryBadges(checks) {
  return [...new Set(checks.map((check) => check.call))].map((call) => {
    const tried = checks.filter((check) => check.call === call);
    const count = (...outcomes) => tried.filter((check) => outcomes.includes(check.outcome)).length;
    const tone = count("raises", "disagrees") ? "bad" : count("used") ? "good" : "";
    const lines = tried.map((check) => `${check.shape}: ${check.outcome} (${check.detail})`);
    const text = `${call} at ${count("used")} of ${tried.length} shapes`;
    return titled(element("span", `badge ${tone}`, text), lines.join("\n"));
  });
}

function workerCard(report) {
  const transport = [report.transport, report.fabric].filter(Boolean).join(" over ");
  const compute = `${report.kernels} kernels on ${report.device}`;
  const load = `${report.running} running · ${report.waiting} waiting`;
  const ranks = report.pids.map((pid, rank) => element("span", "",
    `rank ${rank}`, report.nodes[rank] ? ` on ${report.nodes[rank]}` : "",
    ` · pid ${pid} · ${formatBytes(report.bytes_per_token[rank] ?? 0)}/token`));
  return element("div", `card worker ${report.role}`,
    element("h3", "", report.name, element("span", `badge ${report.state}`, report.state)),
    element("p", "faint", transport ? `${compute} · ${transport}` : compute),
    element("p", "layout faint", report.layout ? describeLayout(report.layout) : ""),
    element("div", "libraries", ...libraryBadges(report.libraries)),
    element("div", "ranks faint", ...ranks),
    element("p", "", `${load} · ${formatPercent(report.cache_usage)} of cache held`),
    ...report.groups.map((group) => groupRow(group, report.cache_bytes)),
    ...report.tiers.map(tierRow));
}

function timeline({ trace, seconds, first_token_seconds: firstToken }, maxSeconds) {
  if (firstToken === null) return titled(bar([["queue", seconds]], maxSeconds), "No token yet");
  const stages = STAGES.map((stage) => [stage, trace[`${stage}_seconds`] ?? 0]);
  const before = stages.slice(0, -1);
  const gap = ["gap", firstToken - sum(before.map(([, time]) => time))];
  const title = stages.map(([stage, time]) => `${stage} ${formatDuration(time)}`).join(", ");
  return titled(bar([...before, gap, stages.at(-1)], maxSeconds), title);
}

function requestRow(record, maxSeconds) {
  const { trace, usage, first_token_seconds: firstToken } = record;
  const route = [trace.prefill_worker, trace.decode_worker].filter(Boolean).join(" → ");
  const number = (text) => element("td", "number", text);
  return element("tr", "",
    titled(element("td", `id ${record.state}`, record.id), `${record.id}: ${record.state}`),
    titled(element("td", "", route, trace.moves ? " (moved)" : ""), trace.reason ?? ""),
    number(formatCount(usage.prompt_tokens)),
    number(formatCount(usage.cached_tokens)),
    number(formatCount(usage.completion_tokens)),
    number(firstToken === null ? "" : formatDuration(firstToken)),
    element("td", "wide", timeline(record, maxSeconds)),
    number(record.state === "completed" ? formatDuration(record.seconds) : record.state));
}

function showHealth(text, good) {
  Object.assign($("health"), { textContent: text, className: `badge ${good ? "good" : "bad"}` });
}

// Replaces only the children that changed, so the others keep their tooltips and selected text.
function updateChildren(id, nodes) {
  const old = [...$(id).children];
  old.slice(nodes.length).forEach((node) => node.remove());
  nodes.forEach((node, index) => {
    if (!old[index]) $(id).append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
}

function render(status) {
  const maxSeconds = Math.max(...status.requests.map((record) => record.seconds));
  document.title = `kvspan · ${status.model}`;
  $("model").textContent = status.model;
  $("uptime").textContent = `up ${formatDuration(status.uptime_seconds)}`;
  updateChildren("figures", figureCards(status));
  updateChildren("workers", status.workers.map(workerCard));
  updateChildren("requests", status.requests.map((record) => requestRow(record, maxSeconds)));
  $("idle").hidden = status.requests.length > 0;
  showHealth(status.problem ?? "serving", status.healthy);
}

async function update() {
  const main = document.querySelector("main");
  const key = sessionStorage.getItem("key");
  try {
    const reply = await fetch("status", {
      headers: key ? { authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(10000),
    });
    const locked = reply.status === 401;
    $("unlock").hidden = !locked;
    $("refused").hidden = !key;
    if (locked) showHealth("locked", false);
    else render(await reply.json());
    main.hidden = locked;
    main.classList.remove("stale");
  } catch {
    showHealth("out of reach", false);
    main.classList.add("stale");
  }
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  update();
});

for (;;) {
  if (!document.hidden) await update();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
