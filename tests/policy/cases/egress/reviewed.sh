# A hosts file from a folder under review counts, since the guest can write only its own copy of that folder.
. "${0%/*}/../../lib.sh"
mkdir project
echo 203.0.113.11 fixed.example.net >project/hosts
under reviewing
run -v "$PWD/project:/work" -v "$PWD/project/hosts:/etc/hosts:ro" "$BUSYBOX" wget -qO- http://fixed.example.net/
