# `pack` builds this from a tree that it has already filled, and defines agentvm_version and agentvm_tree.
Name: agentvm
Version: %{agentvm_version}
Release: 1
Summary: OCI runtime that gives each container a light VM with its own kernel
License: Apache-2.0 AND GPL-2.0-only AND LGPL-2.1-or-later AND MIT AND ISC AND BSD-3-Clause AND Unicode-3.0 AND Zlib AND 0BSD
ExclusiveArch: x86_64 aarch64
%ifarch x86_64
Recommends: qemu-system-x86-core
%else
Recommends: qemu-system-aarch64-core
%endif

# The files are packed as they are, and only the binary says what the host needs.
%global __os_install_post %{nil}
%global _build_id_links none
%global __requires_exclude_from ^/usr/(lib|share)/
AutoProv: no

%description
agentvm stands in for runc under Docker, Podman and containerd. It can close a
container's network, keep API keys outside it, rewind it, and hold its edits
for review. Run "agentvm setup" after installing.

%install
cp -a '%{agentvm_tree}/.' '%{buildroot}'

%post
/usr/lib/agentvm/selinux add /usr/bin/agentvm || true

%preun
[ "$1" != 0 ] || [ ! -x /usr/lib/agentvm/unregister ] || /usr/lib/agentvm/unregister /usr/bin/agentvm

%files
/usr/bin/agentvm
/usr/lib/agentvm
/usr/share/bash-completion/completions/agentvm
/usr/share/fish/vendor_completions.d/agentvm.fish
/usr/share/zsh/site-functions/_agentvm
/usr/share/man/man1/*
/usr/share/doc/agentvm
