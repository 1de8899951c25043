# apt installs from the sources that Ubuntu's images have, but for their signatures.
. "${0%/*}/../../lib.sh"
under ubuntu <<'END'
cat >/etc/apt/sources.list <<'LIST'
deb [trusted=yes] http://archive.ubuntu.com/ubuntu noble main
deb [trusted=yes] http://security.ubuntu.com/ubuntu noble-security main
LIST
apt-get -qq --error-on=any update
apt-get -qq install demo-noble demo-noble-security 2>&1 | grep -o 'Setting up [a-z-]*'
END
