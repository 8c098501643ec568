"""Orders of events that are too rare for the random runs to be relied on."""

import asyncio

from kvspan.core.messages import Peer, SamplingParams, Submit
from kvspan.core.prompt import Prompt
from simulation.world import World, build_config


def test_a_peers_former_addresses_do_not_cut_off_a_transfer_from_its_present_one():
    async def test():
        configs = {"prefill": build_config(), "decode": build_config()}
        deployment = await world.deploy(configs, {"prefill": 1, "decode": 1}, disaggregate="always")
        client = world.ask([0, 1, 2] * 70, SamplingParams(2))
        await asyncio.sleep(0.5)
        # These stand for requests that were routed before prefill-0 restarted, twice.
        decode = deployment.dispatcher.registry.get("decode-0")
        for port in (901, 902, 903):
            former = Peer("prefill", 0, f"simulated:{port}")
            decode.send(Submit(port, Prompt([port % 3] * 20), SamplingParams(1), prefill=former))
            await asyncio.sleep(0.2)
        await world.finish([client])
        assert client.result()[0].trace.prefill == "prefill-0"
        assert len(deployment.replicas["decode-0"].service.peers._connections) == 2

    world = World()
    world.hardware.step_seconds = 0.1
    world.run(test())
