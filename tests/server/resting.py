"""Whether a server without traffic leaves its cores alone."""

import time

from tests.server.running import eventually


def assert_rests(server):
    """In one second, none of its processes spins or polls. A busy machine can only help it pass."""
    processes = [server.process, *server.process.children(recursive=True)]

    def spent():
        return [(sum(p.cpu_times()[:2]), sum(p.num_ctx_switches())) for p in processes]

    def rests():
        before = spent()
        time.sleep(1)
        pairs = zip(before, spent(), strict=True)
        return all(new[0] - old[0] < 0.05 and new[1] - old[1] < 100 for old, new in pairs)

    eventually(rests, timeout_s=10)
