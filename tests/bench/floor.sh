#!/bin/bash
# The least that joining one node takes: the bare commands, with no checks, no record and no sleeps.
# Usage, in the lab's network: floor.sh NODE MCD_IMAGE MCS_CA_FILE
set -euo pipefail
node=$1 image=$2 mcs_ca=$3
on_node() { lab node "$node" -- bash --norc -euo pipefail -c "$@"; }

# Prints the first line of a watch that matches a pattern.
await() {
    local pattern=$1 lines watcher
    shift
    exec {lines}< <(exec timeout --foreground 300 kubectl get --watch "$@")
    watcher=$!
    grep --max-count=1 -- "$pattern" <&"$lines"
    kill "$watcher"
}

# Fetch, pull, apply; then make the kubelet's key.
request=$(on_node '
    umask 077
    sysctl -qw net.ipv4.ip_forward=1
    curl -fsS --cacert /dev/stdin -H "Accept: application/vnd.coreos.ignition+json;version=3.4.0" \
        -o /run/worker.ign https://api-int.lab.test:22623/config/worker
    served() {
        local encoded
        encoded=$(jq -r --arg path "$1" ".storage.files[] | select(.path == \$path).contents.source[6:]" /run/worker.ign)
        printf %b "${encoded//%/\\x}"
    }
    served /var/lib/kubelet/config.json >/run/pull-secret
    bundle=/etc/pki/ca-trust/source/anchors/openshift-config-user-ca-bundle.crt
    served $bundle | install -D /dev/stdin $bundle
    update-ca-trust extract
    podman pull --quiet --authfile /run/pull-secret "$0" >&2
    podman run --rm --privileged --pid=host --net=host -v /:/rootfs --entrypoint /usr/bin/machine-config-daemon "$0" \
        start --node-name "$HOSTNAME" --once-from /run/worker.ign --skip-reboot >&2
    openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /run/kubelet.key \
        -subj "/O=system:nodes/CN=system:node:$HOSTNAME" | base64 -w0
' "$image" <"$mcs_ca")

kubectl create --validate=false -f - <<END
apiVersion: certificates.k8s.io/v1
kind: CertificateSigningRequest
metadata: {name: floor-$node}
spec:
  request: $request
  signerName: kubernetes.io/kube-apiserver-client-kubelet
  usages: [digital signature, client auth]
END
kubectl certificate approve "floor-$node"
await . csr "floor-$node" -o 'jsonpath={.status.certificate}{"\n"}' | base64 -d | on_node '
    cat - /run/kubelet.key | install -D -m 600 /dev/stdin /var/lib/kubelet/pki/kubelet-client.pem
    ln -s kubelet-client.pem /var/lib/kubelet/pki/kubelet-client-current.pem
'
# The shutdown may end the command before it can report success.
on_node 'systemctl reboot --no-block' || true

serving=$(await " system:node:$node\$" csr -o 'jsonpath={.metadata.name} {.spec.username}{"\n"}')
kubectl certificate approve "${serving% *}"
await . csr "${serving% *}" -o 'jsonpath={.status.certificate}{"\n"}' >/dev/null &
issued=$!
await True node "$node" -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{"\n"}'
wait "$issued"
