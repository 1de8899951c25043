"""Over SOAK_MINUTES of mixed work in one sandbox, none of its host processes grows."""

import http.client
import itertools
import statistics
import time
from collections import defaultdict

import echo_server
from processes import CREW, Process
from sandbox import PATIENCE, Sandbox, size, wait_until

SECONDS_A_ROUND = 2
HTTP_PORT = 8080
MEASURES = {"descriptors": Process.descriptors, "threads": Process.threads, "KiB": Process.own_kibibytes}
# An allocator's heap moves by some pages with no leak. QEMU's also indexes the code that it translates.
SLACK_KIB = dict.fromkeys(CREW, 128) | {"machine": 256, "qemu": 4096}

SERVER = f"httpd -p 127.0.0.1:{HTTP_PORT} -h /data; echo >/data/ready; while sleep 1; do seq 200; done"
# No name is used twice, so that whatever is kept for a name or a port adds up.
WORK = """
    mkdir /data/{n}; cd /data/{n}
    seq 2000 >a; ln a b; ln -s b c; mv a d; sync d; cat c; cat ../from-host-{n}
    echo echoed-{n} | nc 127.0.0.1 {port}
    cd /; rm -r /data/{n}
"""


def mixed_work(sandbox: Sandbox, n: int, port: int) -> None:
    file = sandbox.data / f"from-host-{n}"
    file.write_text(f"edited-{n}\n")
    lines = sandbox.exec(WORK.format(n=n, port=port)).succeed().split()
    assert lines == [*map(str, range(1, 2001)), f"edited-{n}", f"echoed-{n}"], lines[-3:]
    client = http.client.HTTPConnection("127.0.0.1", HTTP_PORT, timeout=PATIENCE)
    client.request("GET", f"/{file.name}")
    assert client.getresponse().read() == file.read_bytes()
    client.close()
    file.unlink()


def rarer_work(sandbox: Sandbox, n: int) -> None:
    match n % 8:
        case 0:
            assert sandbox.call("exec", then=["no-such-program"]).finish().status != 0
        case 2:
            sleeper = sandbox.exec("exec sleep 86400")
            wait_until("the exec has a proxy", lambda: "exec proxy" in sandbox.processes())
            sandbox.processes()["exec proxy"].kill()
            assert sleeper.finish().status == 137
        case 4:
            sandbox.call("pause").succeed()
            sandbox.call("resume").succeed()
        case 6:
            assert '"memory"' in sandbox.call("events", "--stats").succeed()


def main() -> None:
    seconds = 60 * size("SOAK_MINUTES", 30)
    port = echo_server.start()
    # The samples of each sixth of the time. The first sixth is for warming up.
    samples: dict[tuple[str, str], list[list[int]]] = defaultdict(lambda: [[] for _ in range(6)])
    with Sandbox("steady", SERVER) as sandbox:
        sandbox.share_network()
        output = sandbox.folder / "output"
        with output.open("wb") as stdout:
            sandbox.create("run", "--detach", stdout=stdout).succeed()
        wait_until("the server runs", (sandbox.data / "ready").exists)
        crew, began = sandbox.processes(), time.monotonic()
        assert crew.keys() == SLACK_KIB.keys(), crew
        for rounds in itertools.count():
            now = time.monotonic()
            if now - began >= seconds:
                break
            for (role, process), (unit, measure) in itertools.product(crew.items(), MEASURES.items()):
                samples[role, unit][int(6 * (now - began) / seconds)].append(measure(process))
            mixed_work(sandbox, rounds, port)
            rarer_work(sandbox, rounds)
            time.sleep(max(0, now + SECONDS_A_ROUND - time.monotonic()))
        assert output.read_text().split().count("200") > seconds / 10, "the first process's output stopped"

    print(f"{rounds} rounds in {seconds // 60} min; the median of each sixth:")
    grown = []
    for (role, unit), sixths in samples.items():
        medians = [statistics.median_low(sixth) for sixth in sixths]
        print(f"{role:12} {unit:12}", *(f"{median:7}" for median in medians))
        if medians[-1] > medians[1] + (SLACK_KIB[role] if unit == "KiB" else 0):
            grown.append(f"{role}'s {unit}")
    assert not grown, f"these grew: {grown}"


main()
