# Installs the tools that the checks need, once, outside the checkout.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/vkgraph-tools
lavapipe_packages=(mesa-lavapipe vulkan-validation-layers libvulkan-loader)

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

# unstable_apt FOLDER ARGUMENT...: apt-get on Debian unstable, through the system's own mirror. It
# keeps its state in the folder, and leaves the system as it is. With the empty status there, an
# `install --download-only` brings every dependency, libc included.
unstable_apt() {
    local folder=$1 mirror
    local apt=(apt-get -qq -o Dir::Etc::sourcelist="$folder/sources.list" -o Dir::Etc::sourceparts=-
        -o Dir::State::lists="$folder/lists" -o Dir::State::status="$folder/status"
        -o Dir::Cache="$folder" -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none)
    if [[ ! -f $folder/status ]]; then
        mkdir -p "$folder"/{lists,archives}/partial
        mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)
        printf '%s [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s sid main\n' \
            deb "$mirror" deb-src "$mirror" >"$folder/sources.list"
        "${apt[@]}" update
        touch "$folder/status"
    fi
    (cd "$folder/archives" && "${apt[@]}" "${@:2}")
}

# unpack_unstable FOLDER: moves the /usr of the packages in FOLDER/apt to FOLDER/usr.
unpack_unstable() {
    local package
    for package in "$1"/apt/archives/*.deb; do dpkg -x "$package" "$1/apt/unpacked"; done
    mv "$1/apt/unpacked/usr" "$1/usr"
    rm -r "$1/apt"
}
