#!/bin/bash
# Every host of a cloud machine runs this as root, at every boot. The launcher sets the variables above.
# shellcheck disable=SC2154
set -uo pipefail
export HOME="${HOME:-/root}" PATH="$PATH:/snap/bin" DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
cd "$(mktemp -d "${TMPDIR:-/var/tmp}/jaxwir.XXXXXX")" || cd /tmp || exit
root=$PWD
record="$records/$(date +%s)-$(hostname)"

work() {
    set -e
    gcloud storage cp --quiet "$records/shipment.tar" shipment.tar
    tar --extract --no-same-owner --file=shipment.tar
    mkdir -p work
    # The image's own Python is too old, so uv fetches the version that jaxwir needs.
    if ! python3 -m pip --version >/dev/null 2>&1; then
        apt-get -qq -o DPkg::Lock::Timeout=600 update
        apt-get -qq -o DPkg::Lock::Timeout=600 install python3-pip
    fi
    python3 -m pip install --quiet --target=tools uv
    tools/bin/uv venv --quiet --python="$python" venv
    cd work
    touch requirements.txt
    ../tools/bin/uv pip install --quiet --compile-bytecode --python=../venv -r ../requirements.txt -r requirements.txt
    export PYTHONPATH="$root/site:$root/work" PYTHONUNBUFFERED=1
    export JAXWIR_PLATFORM="$platform" JAXWIR_COORDINATOR="$coordinator"
    exec ../venv/bin/python -P -m jaxwir.main "${arguments[@]}"
}

save() {
    gcloud storage cp --quiet - "$record$1" 2>/dev/null
}

# A machine that is being pre-empted leaves no status, which is how the launcher knows to replace it.
trap 'exit 143' TERM

echo "installing on $(hostname)" >log
save .log <log
left=$((deadline - $(date +%s)))
timeout --kill-after=30 "$((left > 1 ? left : 1))" \
    bash -c "$(declare -p records root python platform coordinator arguments; declare -f work); work" >>log 2>&1 &
job=$!
ticks=0
while kill -0 "$job" 2>/dev/null; do
    sleep 1
    ((++ticks % 30)) || save .log <log
done
wait "$job"
status=$?
((status != 143)) || sleep 120 # if that was pre-emption, the machine is gone by then
((status == 0 || $(date +%s) < deadline)) || status=124

save .log <log
echo "$status" | save .exit
# The other hosts of a slice need a moment to save their logs.
[[ -z $coordinator ]] || sleep 20
until "${deletion[@]}" >>log 2>&1; do
    echo "This machine could not delete itself. Run: jaxwir-launch down" >>log
    save .log <log
    sleep 300
done
