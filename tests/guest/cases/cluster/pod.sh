# A kubelet runs pods in a privileged container, under their limits, and one reaches the other.
c=$(start --privileged --volume "$(volume containerd):/var/lib/containerd" --tmpfs /var/lib/kubelet \
    --tmpfs /run:exec --volume "$KUBERNETES:$KUBERNETES:ro" --env "KUBERNETES=$KUBERNETES" --env "SLOW=$SLOW" \
    --volume "${GUEST_LIB%/*}/cluster:/cluster:ro" localhost/guest-tools /cluster)
engine logs --follow "$c"
