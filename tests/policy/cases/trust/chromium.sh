# Chromium, which reads no bundle and no variable, trusts the CA through a policy.
. "${0%/*}/../../lib.sh"
c=$(idle --shm-size 256m --memory 2g "$TRUST")
engine exec --user user "$c" chromium --headless --no-sandbox --no-zygote --disable-gpu --disable-background-networking \
    --disable-component-update --disable-extensions --no-first-run --dump-dom https://api.example.com/ |
    grep -oE 'hello from api.example.com|ERR_[A-Z_]+' | sort -u
echo "changed in the image: $(engine diff "$c" | grep -c ' /etc/')"
