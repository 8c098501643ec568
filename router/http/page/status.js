// Draws /status once a second. All text goes in as text nodes, never as markup.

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
const count = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  const scaled = value / 1024 ** power;
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${scaled.toFixed(power && scaled < 100 ? 1 : 0)} ${unit}`;
}

function duration(seconds) {
  if (seconds < 1) return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 30 ? 1 : 0)} s`;
  return seconds < 7200 ? `${count(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

function piece(className, side, share) {
  const node = element("i", className);
  node.style[side] = `${100 * share}%`;
  return node;
}

// `parts` are [class, amount], laid end to end on a scale that ends at `whole`.
function bar(parts, whole) {
  const shown = parts.filter(([, amount]) => amount > 0);
  return element("div", "bar", ...shown.map(([name, size]) => piece(name, "width", size / whole)));
}

function columns(perSecond) {
  const length = perSecond.length / SECONDS_PER_COLUMN;
  const span = (at) => perSecond.slice(at * SECONDS_PER_COLUMN, (at + 1) * SECONDS_PER_COLUMN);
  return Array.from({ length }, (_, at) => sum(span(at)));
}

function figure(tone, label, value, note, heights, top = Math.max(1, ...heights)) {
  const chart = element("div", "chart", ...heights.map((h) => piece("", "height", h / top)));
  return element("div", `card figure ${tone}`,
    element("span", "faint", label),
    element("strong", "", value),
    element("span", "faint", note),
    titled(chart, "The last two minutes"));
}

function figures({ totals, rates, history }) {
  const [prompts, hits] = [columns(history.prompt_tokens), columns(history.cached_tokens)];
  return [
    figure("prefill", "Prompt tokens", `${count(rates.prompt_tokens)} /s`,
      `${count(totals.prompt_tokens)} in all · ${count(totals.waiting)} waiting`, prompts),
    figure("good", "Prefix hit rate", percent(totals.cached_tokens / (totals.prompt_tokens || 1)),
      `${count(totals.cached_tokens)} tokens not computed`,
      hits.map((hit, at) => hit / (prompts[at] || 1)), 1),
    figure("transfer", "Cache handed over", `${bytes(rates.transfer_bytes)}/s`,
      `${bytes(totals.transfer_bytes)} in all`, columns(history.transfer_bytes)),
    figure("decode", "Generated tokens", `${count(rates.completion_tokens)} /s`,
      `${count(totals.completion_tokens)} in all · ${count(totals.running)} running`,
      columns(history.completion_tokens)),
  ];
}

// All groups draw on one pool, so each bar is on the scale of the whole cache.
function group(held, cacheBytes) {
  const [used, cached, host] = [held.pages_in_use, held.pages_cached, held.host_pages]
    .map((pages) => pages * held.page_bytes);
  const layers = `${held.layers} ${held.layers === 1 ? "layer" : "layers"}`;
  return element("div", "group",
    element("span", "", held.name, " ", element("span", "faint", layers)),
    element("span", "faint", `${bytes(used)} in use · ${bytes(cached)} cached`),
    bar([["used", used], ["cached", cached]], Math.max(cacheBytes, used + cached)),
    element("span", "faint", host ? `${bytes(host)} in the host tier` : ""));
}

function worker(report) {
  const link = [report.transport, report.fabric].filter(Boolean).join(" over ");
  const load = `${report.running} running · ${report.waiting} waiting`;
  const ranks = report.pids.map((pid, rank) => element("span", "",
    `rank ${rank} · pid ${pid} · ${bytes(report.bytes_per_token[rank] ?? 0)}/token`));
  return element("div", `card worker ${report.role}`,
    element("h3", "", report.name, element("span", `badge ${report.state}`, report.state)),
    element("p", "faint", `${report.kernels} kernels on ${report.device}${link && ` · ${link}`}`),
    element("div", "ranks faint", ...ranks),
    element("p", "", `${load} · ${percent(report.cache_usage)} of cache held`),
    ...report.groups.map((held) => group(held, report.cache_bytes)));
}

function timeline({ trace, seconds, first_token_seconds: firstToken }, longest) {
  if (firstToken === null) return titled(bar([["queue", seconds]], longest), "No token yet");
  const stages = STAGES.map((stage) => [stage, trace[`${stage}_seconds`] ?? 0]);
  const before = stages.slice(0, -1);
  const gap = ["gap", firstToken - sum(before.map(([, time]) => time))];
  const title = stages.map(([stage, time]) => `${stage} ${duration(time)}`).join(", ");
  return titled(bar([...before, gap, stages.at(-1)], longest), title);
}

function request(record, longest) {
  const { trace, usage, first_token_seconds: firstToken } = record;
  const way = [trace.prefill_worker, trace.decode_worker].filter(Boolean).join(" → ");
  const number = (text) => element("td", "number", text);
  return element("tr", "",
    titled(element("td", `id ${record.state}`, record.id), `${record.id}: ${record.state}`),
    titled(element("td", "", way, trace.moves ? " (moved)" : ""), trace.reason ?? ""),
    number(count(usage.prompt_tokens)),
    number(count(usage.cached_tokens)),
    number(count(usage.completion_tokens)),
    number(firstToken === null ? "" : duration(firstToken)),
    element("td", "wide", timeline(record, longest)),
    number(record.state === "completed" ? duration(record.seconds) : record.state));
}

function showHealth(text, good) {
  Object.assign($("health"), { textContent: text, className: `badge ${good ? "good" : "bad"}` });
}

// Nodes that have not changed stay, and so do their tooltips and any selection in them.
function fill(id, nodes) {
  const old = [...$(id).children];
  old.slice(nodes.length).forEach((node) => node.remove());
  nodes.forEach((node, at) => {
    if (!old[at]) $(id).append(node);
    else if (!old[at].isEqualNode(node)) old[at].replaceWith(node);
  });
}

function draw(status) {
  const longest = Math.max(...status.requests.map((record) => record.seconds));
  document.title = `kvspan · ${status.model}`;
  $("model").textContent = status.model;
  $("uptime").textContent = `up ${duration(status.uptime_seconds)}`;
  fill("figures", figures(status));
  fill("workers", status.workers.map(worker));
  fill("requests", status.requests.map((record) => request(record, longest)));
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
    else draw(await reply.json());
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
