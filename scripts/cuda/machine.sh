# shellcheck shell=bash
# What this machine already has. Sourced by the scripts beside this folder.

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@" && exit 2; }

# shellcheck disable=SC2034 # the scripts that source this read it
TESTED_RELEASES=(11.1 11.6 12.9 13.2)

cache_folder() {
    local base=${XDG_CACHE_HOME:-}
    [[ $base == /* ]] || base=$HOME/.cache
    echo "$base/candle-logsumexp-bound"
}

conda_program() {
    type -P micromamba || type -P mamba || type -P conda || type -P "${MAMBA_EXE:-${CONDA_EXE:-}}" ||
        true
}

has_gpu() {
    [[ $(nvidia-smi -L 2>/dev/null) == GPU* || -e /dev/nvgpu ]]
}

# Prints 86 for compute capability 8.6, or nothing.
gpu_compute_cap() {
    nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
        sed -n '1s/^\([0-9]*\)\.\([0-9]\)$/\1\2/p' || true
}

# Prints the newest CUDA release that the driver supports, or nothing.
driver_release() {
    nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\.[0-9]*\).*/\1/p' || true
}

# Whether release $1 is older than release $2.
is_older() {
    [[ $1 != "$2" ]] && printf '%s\n' "$1" "$2" | sort -VC
}

# Prints the folder under toolkit $1 that holds include/ and lib/.
toolkit_root() {
    local root
    for root in "$1/targets/$(uname -m)-linux" "$1/targets/sbsa-linux" "$1"; do
        [[ ! -d $root ]] || break
    done
    echo "$root"
}

# Prints the tested releases as a list or, with no conda, the nearest that NVIDIA's wheels have.
installable_releases() {
    local IFS=,
    if [[ $(conda_program) ]]; then
        echo "${TESTED_RELEASES[*]}"
    else
        say "leaving out CUDA 11.1 and 11.6, which need micromamba or conda"
        echo 11.8,12.9,13.2
    fi
}
