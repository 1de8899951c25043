# apt installs from the sources that Debian's images have, but for their signatures.
. "${0%/*}/../../lib.sh"
under debian <<'END'
cat >/etc/apt/sources.list <<'LIST'
deb [trusted=yes] http://deb.debian.org/debian trixie main
deb [trusted=yes] http://deb.debian.org/debian-security trixie-security main
deb [trusted=yes] http://security.debian.org/debian-security bullseye-security main
LIST
# With this, as netbase has it, apt looks for SRV records first.
echo 'http 80/tcp' >/etc/services
apt-get -qq --error-on=any update
apt-get -qq install demo-trixie demo-trixie-security demo-bullseye-security 2>&1 | grep -o 'Setting up [a-z-]*'
END
