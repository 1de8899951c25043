# What every agent's image starts with, so that they share these layers. `agentvm launch` appends the
# agent's own `install` commands.
FROM docker.io/library/node:24-trixie-slim

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl g++ git jq less make openssh-client patch pkgconf procps \
        python-is-python3 python3 python3-dev python3-pip python3-venv ripgrep sudo unzip xz-utils \
 && rm -rf /var/lib/apt/lists/*

# The caller's account is added at the first start, and may have the uid of the base image's user.
# The VM is the boundary, so that account may use sudo, and pip outside a virtual environment.
RUN userdel --remove node \
 && printf '%s\n' 'Defaults !fqdn, !pam_acct_mgmt' 'ALL ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/everyone \
 && chmod 440 /etc/sudoers.d/everyone \
 && printf '%s\n' '[global]' 'break-system-packages = true' >/etc/pip.conf

ENV LANG=C.UTF-8 NPM_CONFIG_UPDATE_NOTIFIER=false
ENTRYPOINT []
CMD ["bash"]
