# Installs the tools that the checks need, once, outside the checkout.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/vkgraph-tools

# conda_environment NAME PACKAGE...: prints the folder of an environment with those packages.
conda_environment() {
    local folder=$tools/$1
    shift
    if [[ $(cat "$folder/packages" 2>/dev/null) != "$*" ]]; then
        if ! command -v micromamba >/dev/null; then
            echo "Put micromamba on PATH: it installs $* from conda-forge." >&2
            return 1
        fi
        rm -rf "$folder"
        micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "$@" >&2 || return
        echo "$*" >"$folder/packages"
    fi
    echo "$folder"
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_install() {
    as_root apt-get update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
}
