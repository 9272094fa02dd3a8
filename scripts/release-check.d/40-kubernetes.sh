#!/bin/bash
# A real API server accepts the Kubernetes manifests, and the pods that they describe.
source "$(dirname "$0")/../lib.sh"
needs etcd kube-apiserver kubectl openssl

work=$(mktemp -d)
pids=()
trap 'kill -KILL "${pids[@]}" 2>/dev/null; wait 2>/dev/null; rm -rf "$work"' EXIT
port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }
store=http://127.0.0.1:$(port) api=$(port) token=$(openssl rand -hex 16)
openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
echo "$token,check,1,system:masters" >"$work/tokens"

etcd --data-dir "$work/etcd" --unsafe-no-fsync --listen-client-urls "$store" --advertise-client-urls "$store" \
    --listen-peer-urls "http://127.0.0.1:$(port)" &>"$work/etcd.log" &
pids+=($!)
kube-apiserver --etcd-servers "$store" --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port "$api" \
    --endpoint-reconciler-type none --cert-dir "$work" --token-auth-file "$work/tokens" --allow-privileged \
    --service-account-issuer https://issuer.invalid --service-account-key-file "$work/accounts.key" \
    --service-account-signing-key-file "$work/accounts.key" --service-cluster-ip-range 192.0.2.0/24 \
    --disable-admission-plugins ServiceAccount &>"$work/api.log" &
pids+=($!)

cluster() {
    kubectl --kubeconfig /dev/null --cache-dir "$work/cache" --server "https://127.0.0.1:$api" --token "$token" \
        --certificate-authority "$work/apiserver.crt" --warnings-as-errors "$@"
}
until cluster get --raw /readyz &>/dev/null; do
    ((SECONDS < 240)) || die "the API server did not start: $(tail -5 "$work/api.log")"
    sleep 2
done

for manifest in deploy/kubernetes/{supervisor,smoke}.yaml; do
    cluster create --validate=strict -f "$manifest"
done
# Admission judges a pod only when it is made, and no controller runs here to make one.
cluster get -n sandbox daemonsets,jobs -o json | python3 -c '
import json, sys
for owner in json.load(sys.stdin)["items"]:
    metadata = {"name": owner["kind"].lower(), "namespace": "sandbox"}
    print(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": owner["spec"]["template"]["spec"]}))
' | cluster create --validate=strict -f -

if sed 's/backoffLimit/backofLimit/' deploy/kubernetes/smoke.yaml | cluster create --validate=strict -f - 2>/dev/null; then
    die "the server accepts a misspelt field, so this check proves nothing"
fi
