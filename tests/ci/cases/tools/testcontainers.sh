# Testcontainers starts its Redis module, builds an image, and joins the two on a network.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
name_images
printf '%s\n' "FROM $BUSYBOX" 'RUN uname -r >/built-on' >Dockerfile
# Its reaper is an image that only a registry has.
TESTCONTAINERS_RYUK_DISABLED=true "$CI_TOOLS/python/bin/python" - <<'END' | kernels
from testcontainers.core.container import DockerContainer
from testcontainers.core.image import DockerImage
from testcontainers.core.network import Network
from testcontainers.core.wait_strategies import LogMessageWaitStrategy
from testcontainers.redis import RedisContainer

with Network() as network, DockerImage(".") as image:
    with RedisContainer("redis:7").with_network(network).with_network_aliases("store") as redis:
        client = redis.get_client(decode_responses=True)
        print("Redis runs on", client.info()["os"].split()[1])
        peer = DockerContainer(str(image)).with_network(network)
        peer.with_command(["sh", "-c", "printf 'SET kernel %s\r\nQUIT\r\n' $(uname -r) | nc store 6379; sleep 86400"])
        with peer.waiting_for(LogMessageWaitStrategy(r"\+OK")):
            print("its peer runs on", client.get("kernel"))
            status, output = peer.exec(["sh", "-c", "echo built on $(cat /built-on); exit 3"])
            print(output.decode().strip(), "with status", status)
END
await has_no_sandbox
echo "nothing is left"
