# shellcheck shell=bash
# Sourced by the project's commands. Each need_* function provides something if it is missing.
# System packages come from apt or Homebrew, and everything else is kept in $cache.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache="${XDG_CACHE_HOME:-$HOME/.cache}/pennon"
venv="$cache/venv"
mkdir -p "$cache"
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$cache/target}"
export PENNON_BIN="$CARGO_TARGET_DIR/release/pennon"

# One build serves all the tests, and shares its dependencies with the release build.
# shellcheck disable=SC2034
cargo_test=(cargo test --locked --release --workspace
    --config profile.release.package.pennon.opt-level=1 --config profile.release.package.pennon.debug-assertions=true)

have() { command -v "$1" > /dev/null; }
say() { echo "==> $*" >&2; }
fail() {
    echo "error: $*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" != 0 ]; then
        have sudo || fail "as root, run: $*"
        set -- sudo "$@"
    fi
    "$@" >&2
}

# install_packages "DEBIAN PACKAGES" ["HOMEBREW PACKAGES"]
# shellcheck disable=SC2086
install_packages() {
    if have apt-get; then
        say "Installing $1"
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $1
    elif have brew && [ -n "${2:-}" ]; then
        say "Installing $2"
        brew install $2 >&2
    else
        fail "install what Debian calls $1, then run this again"
    fi
}

# install_from_conda FOLDER PACKAGE...
install_from_conda() {
    local conda
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        fail "put micromamba or conda on PATH, which will then install ${*:2}"
    say "Installing ${*:2} in $cache"
    "$conda" create --quiet --yes --prefix "$cache/$1" --override-channels --channel conda-forge "${@:2}" >&2
}

have_protoc() {
    "${PROTOC:-protoc}" ${PROTOC_INCLUDE:+"-I$PROTOC_INCLUDE"} -o /dev/null google/protobuf/any.proto 2> /dev/null
}

have_rust() {
    local wanted found
    wanted=$(sed -n 's/^rust-version = "1\.\([0-9]*\).*/\1/p' Cargo.toml)
    found=$(rustc --version 2> /dev/null | cut -d. -f2) && have cargo && [ "$found" -ge "$wanted" ]
}

need_compilers() {
    { have cc && have c++; } || install_packages build-essential
    have_protoc || install_packages "protobuf-compiler libprotobuf-dev" protobuf
    PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
    if ! have_rust; then
        # A toolchain of our own, so that an older one stays as its user has it.
        export RUSTUP_HOME="$cache/rustup" CARGO_HOME="$cache/cargo" PATH="$cache/cargo/bin:$PATH"
        if ! have_rust; then
            have curl || install_packages "curl ca-certificates" curl
            say "Installing Rust in $cache"
            curl --proto '=https' -fsS https://sh.rustup.rs |
                sh -s -- -y --no-modify-path --profile minimal --component clippy,rustfmt >&2
        fi
    fi
    [ -e "$PENNON_BIN" ] || say "The first build compiles Lance, which takes about half an hour on two cores"
}

need_node() {
    need_compilers
    cargo build --locked --release
}

need_python() {
    [ ! -x "$venv/bin/pip" ] || return 0
    python3 -c 'import ensurepip' 2> /dev/null || install_packages "python3 python3-venv" python
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "python3 must be 3.10 or newer"
    python3 -m venv --clear "$venv"
}

# need_python_packages REQUIREMENTS
need_python_packages() {
    need_python
    "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$1" >&2
}

need_minio() {
    MINIO_BIN="${MINIO_BIN:-$(command -v minio || echo "$cache/minio/bin/minio")}"
    export MINIO_BIN
    [ ! -x "$MINIO_BIN" ] || return 0
    [ "$MINIO_BIN" = "$cache/minio/bin/minio" ] || fail "MINIO_BIN is not a program: $MINIO_BIN"
    install_from_conda minio minio-server
}

# The tools that check deploy/, which is tested on Linux alone.
need_deploy_tools() {
    export DEPLOY_TOOLS="$cache/deploy/bin"
    [ "$(uname)" = Linux ] || return 0
    have systemd-analyze || install_packages systemd
    [ -x "$DEPLOY_TOOLS/helm" ] ||
        install_from_conda deploy kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4 etcd docker-compose
    [ ! -x "$DEPLOY_TOOLS/promtool" ] || return 0
    # Unpacked, since installing it would start a server. Newer releases have promtool in a package of its own.
    local folder="$cache/deploy/prometheus" package
    as_root apt-get update -qq
    mkdir -p "$folder"
    for package in $(apt-cache search --names-only '^(prometheus|promtool)$' | cut -d' ' -f1); do
        (cd "$folder" && apt-get download -qq "$package" && dpkg-deb --extract "$package"_*.deb .) >&2
    done
    ln -sf "$folder"/usr/bin/{prometheus,promtool} "$DEPLOY_TOOLS"
}

need_npm() { have npm || install_packages "nodejs npm" node; }

need_azurite() {
    AZURITE_BIN="${AZURITE_BIN:-$(command -v azurite-blob || echo "$cache/azurite/node_modules/.bin/azurite-blob")}"
    export AZURITE_BIN
    [ ! -x "$AZURITE_BIN" ] || return 0
    say "Installing Azurite in $cache"
    npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$cache/azurite" azurite@3.35.0 >&2
}

# Its optional packages are large, so only this machine's engine is named.
need_lancedb_node() {
    export LANCEDB_NODE_MODULES="$cache/lancedb-node/node_modules"
    [ ! -d "$LANCEDB_NODE_MODULES/@lancedb/lancedb" ] || return 0
    say "Installing LanceDB's Node client in $cache"
    local engine
    engine=$(node -p 'process.platform + "-" + process.arch + (process.platform == "linux" ? "-gnu" : "")')
    npm install --silent --no-audit --no-fund --ignore-scripts --omit=optional --prefix "$cache/lancedb-node" \
        @lancedb/lancedb@0.40.0 "@lancedb/lancedb-$engine@0.40.0" apache-arrow@18.1.0 >&2
}

need_java() { java -version 2> /dev/null || install_packages default-jre-headless openjdk@17; }

# PyFlink pins old versions of what the other tests need, so it has an environment of its own.
need_flink() {
    export FLINK_PYTHON="$cache/flink/bin/python"
    [ -x "$cache/flink/bin/pip" ] || python3 -m venv --clear "$cache/flink"
    "$cache/flink/bin/pip" install --quiet --disable-pip-version-check --no-compile -r examples/flink/requirements.txt >&2
}

# The shards of this older Lance lie elsewhere, and are adopted too.
need_pylance_14() {
    export PYLANCE_14="$cache/pylance14"
    [ -d "$PYLANCE_14/lance" ] ||
        "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --target "$PYLANCE_14" pylance==14.0.2 >&2
}
