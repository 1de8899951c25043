# sudo and sshd clear the environment, and what they run still trusts the CA.
. "${0%/*}/../../lib.sh"
c=$(idle "$TRUST")
engine exec --user user "$c" sudo curl -sS https://api.example.com/
inside "$c" <<'END'
mkdir -p /run/sshd /home/user/.ssh
ssh-keygen -q -t ed25519 -N '' -f /tmp/id
cp /tmp/id.pub /home/user/.ssh/authorized_keys
/usr/sbin/sshd -o ListenAddress=127.0.0.1 -o LoginGraceTime=0 -o PrintMotd=no
login() { ssh -q -i /tmp/id -o StrictHostKeyChecking=no -o KexAlgorithms=curve25519-sha256 user@127.0.0.1 "$@"; }
login curl -sS https://api.example.com/
echo 'curl -sS -H "x-api-key: $API_KEY" https://api.example.com/check' | login | tail -n 1
END
