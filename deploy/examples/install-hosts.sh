#!/bin/sh
# Installs or upgrades covey on many hosts over ssh, all at once:
#
#   install-hosts.sh covey-0.1.0-py3-none-any.whl cluster.key node1 node2 node3 node4
#
# The first three hosts found the cluster, and all join those. Each host needs Python 3.11 or later with
# venv, and an ssh login that is root or may use sudo without a password. Repeating it is safe.
set -eu

if [ $# -lt 3 ]; then
    echo "usage: $0 WHEEL KEY_FILE HOST..." >&2
    exit 2
fi
wheel=$1 key=$2
shift 2
wheel_name=$(basename "$wheel")

# These words become part of a remote command.
for word in "$wheel_name" "$@"; do
    case $word in
    -* | *[!A-Za-z0-9_.@+-]*) echo "$0: not a plain name: $word" >&2 && exit 2 ;;
    esac
done

founders=$(($# < 3 ? $# : 3)) joins='' count=0
for host; do
    count=$((count + 1))
    [ "$count" -gt "$founders" ] || joins="$joins --join ${host#*@}"
done

bundle=$(mktemp -d)
trap 'rm -rf "$bundle"' EXIT
cp "$wheel" "$bundle/"
install -m 600 "$key" "$bundle/cluster.key"
cat >"$bundle/setup" <<SETUP
set -eu
umask 022
python3 -m venv /opt/covey
/opt/covey/bin/pip install --quiet "./$wheel_name"
/opt/covey/bin/pip install --quiet --force-reinstall --no-deps "./$wheel_name"
ln -sf /opt/covey/bin/covey /opt/covey/bin/coveyd /usr/local/bin/
/opt/covey/bin/coveyd install --key-file cluster.key "\$@"
SETUP

set_up() {
    tar -C "$bundle" -cf - . | ssh -o BatchMode=yes "$1" "set -e
        folder=\$(mktemp -d); trap 'rm -rf \"\$folder\"' EXIT; cd \"\$folder\"; tar -xf -
        \$([ \$(id -u) = 0 ] || echo sudo -n) sh setup $2"
}

count=0 started=''
for host; do
    count=$((count + 1)) options=$joins
    [ "$count" -gt "$founders" ] || options="$joins --expect $founders"
    [ $# -gt 1 ] || options='--expect 1'
    set_up "$host" "$options" &
    started="$started $!=$host"
done

status=0
for entry in $started; do
    wait "${entry%%=*}" || { echo "failed on ${entry#*=}" >&2 && status=1; }
done
exit $status
