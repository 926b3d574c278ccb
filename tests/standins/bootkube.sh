#!/bin/sh
# Fills the new cluster, and ends once $1 masters are Ready. Only then are workers served.
set -eu
cd /opt/openshift
export KUBECONFIG=auth/kubeconfig
api() {
    curl --fail --silent --cacert tls/kube-ca.crt --cert tls/admin.crt --key tls/admin.key "https://api-int.lab.test:6443$1"
}
ready_masters() {
    api '/api/v1/nodes?labelSelector=node-role.kubernetes.io/master' |
        jq '[.items[].status.conditions[] | select(.type == "Ready" and .status == "True")] | length'
}

echo "Waiting for the API server"
until api /readyz >/dev/null; do sleep 0.3; done
for list in manifests/*.json; do
    until kubectl apply --server-side --validate=false -f "$list" >/dev/null; do sleep 0.3; done
done
echo "Waiting for $1 masters"
until [ "$(ready_masters)" = "$1" ]; do sleep 0.5; done
ln -f worker.json mcs/worker.json
touch .bootkube.done
echo "bootkube.service complete"
