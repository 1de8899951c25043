# shellcheck shell=bash
# These cases look at the host's side of a container. Run some with:
#   RUNTIME=agentvm conformance/with-engine docker tests/run-cases --cases tests/host/cases cgroups commands

# cgroup CONTAINER CONTROLLER: the folder that holds the container's first process.
cgroup() {
    awk -F: -v controller="$2" '
        $2 == "" { v2 = $3 }
        index("," $2 ",", "," controller ",") { v1 = "/" controller $3 }
        END { print "/sys/fs/cgroup" (v1 ? v1 : v2) }' "/proc/$(inspect "$1" .State.Pid)/cgroup"
}

# cpu_limit FOLDER: its quota and period.
cpu_limit() { cat "$1/cpu.max" 2>/dev/null || cat "$1"/cpu.cfs_{quota,period}_us | xargs; }

# at_least NUMBER COMMAND...: the command prints a number that large.
at_least() { (($("${@:2}") >= $1)); }

# remove CONTAINER: at once. Podman's `rm --force` alone would wait for SIGTERM to work.
remove() { quiet engine kill "$1" && quiet engine rm --force "$1"; }
