# shellcheck shell=bash
# Installs toolchains into the cache, a folder per release. Sourced by with-cuda.
#
# A release is fetched into a staging folder under a lock, then renamed into place. So a folder
# that exists is complete, however many installs run at once or are killed.

cache=$(cache_folder)

# Whether release $1 is installed as $2: a `compiler`, or a `toolkit` that can also build candle.
is_installed() {
    local prefix=$cache/toolchains/$1
    [[ -d $prefix ]] || return 1
    [[ $2 == compiler ]] || [[ -x $prefix/bin/nvcc && -e $(toolkit_root "$prefix")/lib/libcublas.so ]]
}

# Prints the release to build candle with, for architecture $1 and a driver of release $2, if there
# is one. candle ships PTX, so the toolkit must be no newer than the driver.
default_release() {
    local arch=${1//[!0-9]/} driver=$2 release=13.0
    ((${arch:-86} >= 20)) || arch=$((10 * arch)) # as in candle, 9 means 90
    ((${arch:-86} >= 75)) || release=12.9 # CUDA 13 dropped the older GPUs
    if [[ $driver ]] && is_older "$driver" "$release"; then
        release=${driver/12.7/12.6} # a driver's release, but no toolkit's
    fi
    echo "$release"
}

# Installs the releases in the comma-separated list $1, except those in the space-separated list $2.
# $3 is the release of the toolkit in use. Paths in the first list are left to the build.
install_compilers() {
    local present=" $2 " own_release=$3 entries entry release releases=()
    IFS=, read -ra entries <<<"${1// /}"
    for entry in "${entries[@]}"; do
        if [[ $entry =~ ^([0-9]+\.[0-9]+)(\.[0-9]+)?$ ]]; then
            releases+=("${BASH_REMATCH[1]}")
        elif [[ $entry == all && $(conda_program) ]]; then
            releases+=("${TESTED_RELEASES[@]}")
        elif [[ $entry =~ ^[0-9]+$ && $own_release != "$entry".* ]]; then
            release=$(printf '%s\n' "${TESTED_RELEASES[@]}" | grep "^$entry\." | tail -n 1) || true
            releases+=("${release:-$entry.0}")
        fi
    done
    for release in "${releases[@]}"; do
        [[ $present == *" $release "* ]] || install_release "$release" compiler || return
    done
}

install_release() (
    local release=$1 kind=$2 fetch=from_wheels source="NVIDIA's wheels"
    local prefix=$cache/toolchains/$1 staging=$cache/staging log=$cache/install.log
    ! is_installed "$release" "$kind" || return 0
    mkdir -p "$cache/toolchains" && exec 9>"$cache/install.lock" || return
    flock -n 9 || { say "waiting for another install" && flock 9; } || return
    ! is_installed "$release" "$kind" || return 0

    [[ ! $(conda_program) ]] || prefers_wheels "$release" || fetch=from_conda source=conda-forge
    say "installing CUDA $release from $source into $prefix"
    rm -rf "$staging" && mkdir "$staging" || return
    if ! $fetch "$release" "$kind" "$staging" >"$log" 2>&1 </dev/null; then
        tail -n 8 "$log" >&2
        rm -rf "$staging"
        say "cannot install CUDA $release (the whole log is in $log)"
        return 1
    fi
    # A bare compiler gives way to the toolkit of its release.
    { [[ ! -e $prefix ]] || mv "$prefix" "$staging/old"; } && mv "$staging/new" "$prefix" &&
        rm -rf "$staging"
)

# For these releases conda-forge has only NVRTC too, and in a far larger download.
prefers_wheels() {
    [[ $1 == 11.[78] ]] && python3 -m pip --version &>/dev/null
}

# Each of the next two leaves release $1, as kind $2, in $3/new.
from_conda() {
    local release=$1 kind=$2 staging=$3
    local create=("$(conda_program)" create --yes --quiet --override-channels --channel conda-forge)
    if ! is_older "$release" 12.0; then
        local packages=(cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-nvdisasm cuda-cuobjdump)
        [[ $kind == compiler ]] ||
            packages+=(cuda-driver-dev cuda-nvrtc-dev libcublas-dev libcurand-dev cuda-cupti)
        "${create[@]}" --prefix "$staging/new" "cuda-version=$release" "${packages[@]}" || return
        # cuBLAS's headers, without its library of half a gigabyte.
        [[ $kind == toolkit ]] || {
            "${create[@]}" --no-deps --prefix "$staging/headers" "cuda-version=$release" libcublas-dev &&
                cp -a "$(toolkit_root "$staging/headers")/include" "$(toolkit_root "$staging/new")"
        } || echo "going on without cuBLAS's headers"
    elif [[ $kind == compiler ]]; then
        # These releases come as 2 GB with no nvcc. Only NVRTC is kept, and no copy of the rest.
        CONDA_PKGS_DIRS=$staging/packages "${create[@]}" --no-deps --prefix "$staging/all" \
            "cudatoolkit=$release" && keep_nvrtc "$release" "$staging/all/lib" "$staging"
    else
        echo "conda-forge has no nvcc before 12.0: update the driver, or install its own toolkit"
        return 1
    fi
}

from_wheels() {
    local release=$1 kind=$2 staging=$3 major=${1%%.*}
    local pip=(pip_install "$staging/all")
    if ! python3 -m pip --version; then
        echo "this needs micromamba, conda or Python's pip: install one of them"
        return 1
    elif ! is_older "$release" 13.0; then
        # NVIDIA's cuda-toolkit pins each part to the release.
        local parts=nvcc,nvvm,crt,cudart,cccl
        [[ $kind == compiler ]] || parts+=,nvrtc,cublas,curand,cupti
        "${pip[@]}" "cuda-toolkit[$parts]==$release.*" "nvidia-cuda-nvdisasm==$release.*" \
            "nvidia-cuda-cuobjdump==$major.*" &&
            mv "$staging/all/nvidia/cu$major" "$staging/new" && make_linkable "$staging/new"
    elif [[ $kind == compiler ]] && ! is_older "$release" 11.7; then
        "${pip[@]}" "nvidia-cuda-nvrtc-cu$major==$release.*" &&
            keep_nvrtc "$release" "$staging/all/nvidia/cuda_nvrtc/lib" "$staging"
    else
        echo "the wheels have nvcc from 13.0 and NVRTC from 11.7: for $release, install micromamba"
        return 1
    fi
}

# Copies release $1's NVRTC from folder $2 to $3/new, and adds the runtime's headers, such as
# cuda_fp16.h. Only the wheels have those for 11.x, and releases before 11.7 get 11.7's.
keep_nvrtc() {
    local release=$1 staging=$3
    mkdir -p "$staging/new/lib" && cp -a "$2"/libnvrtc*.so* "$staging/new/lib" || return
    ! is_older "$release" 11.7 || release=11.7
    {
        pip_install "$staging/headers" --no-deps "nvidia-cuda-runtime-cu${release%%.*}==$release.*" &&
            mv "$staging/headers/nvidia/cuda_runtime/include" "$staging/new"
    } || echo "going on without the runtime's headers"
}

pip_install() {
    python3 -m pip install --quiet --only-binary :all: --target "$@"
}

# Wheels are made for running programs. Linking one also takes libraries by their plain names,
# and a stub of the driver, whose functions all return CUDA_ERROR_STUB_LIBRARY.
make_linkable() {
    local lib=$1/lib library
    for library in "$lib"/*.so.*; do
        ln -sf "${library##*/}" "${library%%.so.*}.so" || return
    done
    mkdir -p "$lib/stubs" && {
        cc -E -P -x c "$1/include/cuda.h" | grep -oE '\bcu[A-Z][A-Za-z0-9_]* *\(' | tr -d ' ('
        printf '%s\n' cuProfilerStart cuProfilerStop
    } | sort -u | sed 's/.*/int &(void) { return 34; }/' |
        cc -shared -fPIC -x c - -Wl,-soname,libcuda.so.1 -o "$lib/stubs/libcuda.so"
}
