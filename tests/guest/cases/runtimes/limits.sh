# Java, Node, .NET and Go size themselves to the container's limits. .NET takes three quarters of
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
# the memory, and Go never goes below two threads.
run --cpus 1 --memory 300m --volume "$RUNTIMES:$RUNTIMES:ro" --workdir "$RUNTIMES" \
    --env DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 "$DEV" sh -ec '
    echo java: $(env/bin/java Limits)
    echo node: $(env/bin/node -p "process.constrainedMemory() / 2 ** 20")
    echo dotnet: $(env/lib/dotnet/dotnet limits.dll)
    echo go: $(./limits-go 2>&1)'
