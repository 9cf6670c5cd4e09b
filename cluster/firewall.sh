#!/usr/bin/env bash
# firewall.sh NODE...  closes Ray's ports on this machine, and the random ones on which gloo and NCCL listen,
#                      to all but the given names, addresses or networks. It replaces its own earlier rules.
# firewall.sh --open   removes those rules, as a reboot does.
# It needs nftables, and root or sudo without a password.
set -euo pipefail
PATH=$PATH:/usr/sbin
refuse() {
    echo "error: $1" >&2
    exit 2
}
load() { # nftables applies all of its input or none of it.
    local nft=(nft --file -)
    ((EUID == 0)) || nft=(sudo --non-interactive "${nft[@]}")
    printf '%s\n' 'add table inet distlm' 'delete table inet distlm' "$@" | "${nft[@]}"
}

(($#)) || refuse "no node is named; give every node of the cluster, or --open"
command -v nft >/dev/null || refuse "nft is missing; install nftables"
if [[ $1 == --open ]]; then
    load
    exit
fi

allowed=('iif lo accept')
if [[ -n ${SSH_CONNECTION:-} ]]; then # The SSH server may listen on one of the closed ports.
    allowed+=("tcp dport ${SSH_CONNECTION##* } accept")
fi
for node; do
    if [[ $node =~ ^[0-9.]+(/[0-9]+)?$ || $node =~ ^[0-9a-fA-F:]*:[0-9a-fA-F:]*(/[0-9]+)?$ ]]; then
        addresses=$node
    else
        addresses=$(getent ahosts -- "$node" | cut -d ' ' -f 1 | sort -u) ||
            refuse "$node has no address; check the name, or give the address instead"
    fi
    for address in $addresses; do
        [[ $address == *:* ]] && family=ip6 || family=ip
        allowed+=("$family saddr $address accept")
    done
done

first_random_port=$(cut -f 1 /proc/sys/net/ipv4/ip_local_port_range)
ports="{ 6379, 8265, 10001-19999, $first_random_port-65535 }"
# Only the packet that opens a connection is refused, so replies to this machine's own connections arrive.
load 'table inet distlm {' 'chain input {' 'type filter hook input priority 0' "${allowed[@]}" \
    "tcp dport $ports tcp flags & (syn | ack) == syn reject with tcp reset" '}' '}'
