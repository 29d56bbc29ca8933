#!/usr/bin/env bash
# Starts the cluster of cluster.py, in its namespaces and its folder.
set -euo pipefail
programs=$1 runtime=$2 address=$3 here=$PWD
shift 3
export PATH=$programs:$runtime/usr/bin:$runtime/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin
unset "${!http@}" "${!HTTP@}"

# Everything that the node writes stays in this folder, or in memory.
mkdir lib log opt etc etc-work
mount -t overlay -o "lowerdir=/etc,upperdir=$here/etc,workdir=$here/etc-work" etc /etc
mount -t tmpfs run /run
mount --bind lib /var/lib
mount --bind log /var/log
mount -t sysfs sysfs /sys
mount -t tmpfs cgroup /sys/fs/cgroup
for controllers; do
  mkdir "/sys/fs/cgroup/${controllers#name=}"
  mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
done
# kubelet would change these for the whole host, unless they already have its values.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p /run)
  echo "${setting#*=}" >"$file"
  [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /
hostname node
: >/etc/resolv.conf
ip link set lo up
ip address add "$address/32" dev lo

mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods",
 "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.98.0.0/16"}}]}
END
cat >containerd.toml <<END
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "$here/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "example.com/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$runtime/usr/lib/cni"
END
cat >kubelet.yml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 100Mi, imagefs.available: 100Mi}
END
for name in admin user; do
  token=$(openssl rand -hex 16)
  echo "$token,$name,$name,$([ $name = admin ] && echo system:masters || echo users)" >>tokens
  cat >$name.conf <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
 "clusters": [{"name": "test", "cluster":
   {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true}}],
 "users": [{"name": "$name", "user": {"token": "$token"}}],
 "contexts": [{"name": "test", "context": {"cluster": "test", "user": "$name"}}]}
END
done
openssl genrsa -out accounts.key 2048
admin=(kubectl --kubeconfig admin.conf --cache-dir cache)

etcd --data-dir etcd --unsafe-no-fsync >etcd.log 2>&1 &
containerd --config containerd.toml >containerd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates \
  --advertise-address "$address" --service-cluster-ip-range 10.97.0.0/24 \
  --token-auth-file tokens --authorization-mode RBAC --kubelet-preferred-address-types InternalIP \
  --service-account-issuer https://example.com --service-account-key-file accounts.key \
  --service-account-signing-key-file accounts.key >apiserver.log 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 0.2; done
ctr -n k8s.io images import images.tar
rm ./*.tar
until "${admin[@]}" get --raw /readyz >/dev/null 2>&1; do sleep 0.2; done
common=(--kubeconfig admin.conf --leader-elect=false --secure-port 0)
kube-controller-manager "${common[@]}" --service-account-private-key-file accounts.key \
  --pvclaimbinder-sync-period 2s >controllers.log 2>&1 &
kube-scheduler "${common[@]}" >scheduler.log 2>&1 &
kubelet --config kubelet.yml --kubeconfig admin.conf --node-ip "$address" >kubelet.log 2>&1 &
"${admin[@]}" wait --for=create node/node --timeout 60s
"${admin[@]}" wait --for=condition=Ready node/node --timeout 60s
touch ready
wait
