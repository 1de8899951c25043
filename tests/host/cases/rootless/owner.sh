# A rootless container's root is the caller, and its other users are the caller's subordinate ids.
run --volume "$PWD:/work" "$BUSYBOX" sh -c 'cd /work; touch roots others; chown 5:5 others; stat -c %u roots others'
[[ -O roots ]] && echo "root is me"
echo $(($(stat -c %u others) - $(awk -F: -v user="$USER" '$1 == user { print $2 }' /etc/subuid)))
