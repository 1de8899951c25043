# A profile's rules for paths bind the file server, and a profile that is not loaded is refused by name.
apparmor_parser --replace --skip-cache <<'PROFILE'
abi <abi/3.0>,
profile no-secrets flags=(attach_disconnected,mediate_deleted) {
  capability, file, network, ptrace, signal,
  deny /secret r,
}
PROFILE
echo hidden >secret
status run --security-opt apparmor=no-secrets --volume "$PWD/secret:/secret" "$BUSYBOX" cat /secret 2>&1 | grep -oE 'hidden|Permission denied|^status.*'
status run --security-opt apparmor=missing "$BUSYBOX" true 2>&1 | grep -oE 'cannot use the AppArmor profile[^;]*|^status.*'
