# Installs what is missing and builds winnow. Sourced by ./run, ./test, tools/lint and .ci/run.
# Standard output, standard input and the working directory are left to the caller.
# shellcheck shell=bash

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
build_dir=$(cd "$root" && realpath -m "${WINNOW_BUILD_DIR:-build}")
venv=$build_dir/venv
include_dirs=(/usr/include /usr/include/*-linux-gnu /usr/local/include)

# shellcheck source=/dev/null
system=$(. /etc/os-release 2>/dev/null && echo "$ID-${VERSION_ID:-}") || system=unknown
if [[ $system == debian-12 ]]; then boost=libboost1.81-dev; else boost=libboost-dev; fi
# Version 22 skips the system's headers, and so takes a third of the time.
if [[ $system == debian-12 ]]; then tidy=clang-tidy-22; else tidy=clang-tidy-19; fi

# Each need is PACKAGE=PROOF. The proof that it is there is a header, a script, a Python module or a program.
build_needs=(
  "g++=${CXX:-c++}" cmake=cmake ninja-build=ninja pkg-config=pkg-config
  "$boost=boost/url.hpp" # New in Boost 1.81.
  libcli11-dev=CLI/CLI.hpp libfmt-dev=fmt/core.h libhwy-dev=hwy/highway.h libpcre2-dev=pcre2.h
  libspdlog-dev=spdlog/spdlog.h libutf8proc-dev=utf8proc.h nlohmann-json3-dev=nlohmann/json.hpp
  prometheus-cpp-dev=prometheus/registry.h libcurl4-openssl-dev=curl/curl.h libssl-dev=openssl/evp.h
  libyaml-cpp-dev=yaml-cpp/yaml.h libzmq3-dev=zmq.h cppzmq-dev=zmq_addon.hpp libedit-dev=histedit.h
  libjs-marked=javascript/marked/marked.min.js
  python3-pip=python:pip # With which CMake fetches XGrammar.
)
test_needs=(libgtest-dev=gtest/gtest.h libgmock-dev=gmock/gmock.h python3-venv=python:ensurepip openssl=openssl)
[[ $system != debian-12 ]] || test_needs+=(chromium=chromium) # Ubuntu has it only as a snap.
package_needs=(dpkg-dev=dpkg-shlibdeps file=file)
sanitizer_needs=(
  clang-19=clang++-19 libclang-rt-19-dev=/usr/lib/llvm-19/lib/clang/19/include/fuzzer/FuzzedDataProvider.h
  llvm-19=llvm-symbolizer-19
)
emulator_needs=("${boost/libboost/libboost-context}=/usr/lib/$HOSTTYPE-linux-gnu/libboost_context.so")
lint_needs=(clang-format-19=clang-format-19 "$tidy=$tidy")

# Options of pytest. Many tests mostly wait, so there is one more process than cores. A file's tests share servers.
side_by_side=(--numprocesses "$(($(nproc) < 4 ? $(nproc) + 1 : 4))" --dist loadfile)

say() { echo "winnow: $*" >&2; }

fail() {
  say "$@"
  exit 1
}

has() {
  local dir prefixes
  case $1 in
    /*) [[ -e $1 ]] ;;
    *.h | *.hpp | *.js)
      IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
      for dir in "${include_dirs[@]}" /usr/share "${prefixes[@]/%//include}" "${prefixes[@]/%//share}"; do
        [[ ! -f $dir/$1 ]] || return 0
      done
      return 1
      ;;
    python:*) python3 -c "import ${1#python:}" 2>/dev/null ;;
    *) command -v "$1" >/dev/null ;;
  esac
}

# install_missing NEED...
install_missing() {
  local need missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=120)
  for need in "$@"; do
    has "${need#*=}" || missing+=("${need%%=*}")
  done
  ((${#missing[@]} > 0)) || return 0

  if [[ $system != debian-12 && $system != ubuntu-24.04 ]]; then
    fail "install this system's equivalents of these Debian packages, then try again: ${missing[*]}"
  fi
  local advice="as root, run: apt-get install ${missing[*]}"
  if (($(id -u) != 0)); then
    has sudo || fail "packages are missing; $advice"
    apt=(sudo "${apt[@]}")
  fi
  say "installing ${missing[*]}"
  # One unreachable source fails the update, but need not fail the installation.
  "${apt[@]}" update >&2 </dev/null || true
  "${apt[@]}" install -y --no-install-recommends --no-remove "${missing[@]}" >&2 </dev/null ||
    fail "could not install the missing packages; $advice"
}

# install_python_packages REQUIREMENTS_FILE
install_python_packages() {
  local installed=$venv/${1##*/}
  cmp -s "$1" "$installed" && return
  say "installing the Python packages of ${1#"$root"/}"
  { python3 -m venv "$venv" && "$venv/bin/pip" install -q --disable-pip-version-check -r "$1"; } >&2 ||
    fail "could not install the Python packages of $1"
  cp "$1" "$installed"
}

# Exports CUDACXX, by which CMake finds nvcc. Fails if there is none.
find_nvcc() {
  CUDACXX=$(command -v "${CUDACXX:-nvcc}" || command -v "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc") && export CUDACXX
}

# Sets `architectures` to CMake's list for this machine's GPUs, or else `why_cpu`.
choose_architectures() {
  local capability found=()
  architectures='' why_cpu=''
  for capability in $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sort -u); do
    [[ $capability =~ ^[0-9]+\.[0-9]$ ]] || continue
    why_cpu="the GPU has compute capability $capability, below 8.0"
    ((${capability%.*} < 8)) || found+=("${capability/./}")
  done
  if ((${#found[@]} == 0)); then
    why_cpu=${why_cpu:-nvidia-smi finds no GPU}
  elif ! find_nvcc; then
    why_cpu="there is a GPU, but no nvcc; install the CUDA toolkit to use it"
  elif [[ ! $("$CUDACXX" --version) =~ release\ ([0-9]+) ]] || ((BASH_REMATCH[1] < 12)); then
    why_cpu="$CUDACXX is older than CUDA 12"
  else
    for capability in "${found[@]}"; do
      if ! grep -qx "sm_$capability" <<<"$("$CUDACXX" --list-gpu-code)"; then
        architectures='' why_cpu="$CUDACXX is too old for this GPU (sm_$capability)"
        return
      fi
      [[ $capability != 90 ]] || capability=90a # Hopper's own instructions.
      architectures+=${architectures:+;}$capability
    done
  fi
}

recommend_nccl() {
  (($(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -c .) > 1)) || return 0
  python3 -c 'import ctypes; ctypes.CDLL("libnccl.so.2")' 2>/dev/null ||
    say "there are several GPUs, but no NCCL; install libnccl2 from NVIDIA's repository for a faster -tp"
}

is_configured() {
  local option
  [[ -f $build_dir/build.ninja ]] || return 1
  for option in "$@"; do
    grep -qx "${option%%=*}:[A-Z]*=${option#*=}" "$build_dir/CMakeCache.txt" || return 1
  done
}

# configure [NAME=VALUE...] runs CMake for this machine, unless its cache already has these values.
configure() {
  local options=("$@")
  choose_architectures
  if [[ -n $architectures ]]; then
    options+=(WINNOW_CUDA=ON "CMAKE_CUDA_ARCHITECTURES=$architectures")
  else
    options+=(WINNOW_CUDA=OFF)
  fi
  is_configured "${options[@]}" && return
  [[ -n $architectures ]] || say "building the CPU engine alone: $why_cpu"
  [[ -z $architectures ]] || recommend_nccl
  [[ -f $build_dir/build.ninja ]] || options=(WINNOW_TESTS=OFF "${options[@]}")
  cmake -S "$root" -B "$build_dir" --preset default "${options[@]/#/-D}" >&2 || fail "CMake failed; see above"
}

# build TARGET [NAME=VALUE...] prints nothing if all is up to date.
build() {
  mkdir -p "$build_dir"
  (
    flock 9 # Two commands may start at once.
    configure "${@:2}"
    [[ $(ninja -C "$build_dir" -n "$1" 2>&1) == *"no work to do"* ]] ||
      ninja -C "$build_dir" -j "$(nproc)" "$1" >&2 || fail "the build failed; see above"
  ) 9>"$build_dir/.lock" </dev/null
}
