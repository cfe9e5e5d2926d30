# shellcheck shell=bash
# Installs missing tools, or prints the line that would. Sourced from the repository's root.

give_up() {
  printf '%s. To fix it:\n  %s\n' "$1" "$2" >&2
  exit 1
}

# need COMMAND DEBIAN_PACKAGE [PACKAGE_ELSEWHERE]
need() {
  command -v "$1" >/dev/null || install_package "${@:2}"
}

install_package() {
  local sudo="" line
  [ "$(id -u)" = 0 ] || sudo="sudo "
  if command -v apt-get >/dev/null; then
    line="${sudo}apt-get update -qq && ${sudo}env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $1"
  elif command -v dnf >/dev/null; then
    line="${sudo}dnf install -y ${2:-$1}"
  elif command -v brew >/dev/null; then
    line="brew install ${2:-$1}"
  else
    give_up "$1 is missing" "install ${2:-$1} with your system's package manager"
  fi
  echo "Installing $1"
  bash -c "$line" || give_up "Could not install $1" "$line"
}

# need_python FOLDER PIP_ARGUMENTS...: installs packages under target/FOLDER.
need_python() {
  [ -d "target/$1" ] && return
  python3 -m pip --version >/dev/null 2>&1 || install_package python3-pip
  local line="python3 -m pip install --quiet --target target/$1 ${*:2}"
  echo "Installing ${*: -1} into target/$1"
  bash -c "$line" || give_up "Could not install ${*: -1}, which needs Python 3.10 or later" "$line"
}

# need_conda PACKAGE [VERSION]: installs it under target/tools/PACKAGE.
need_conda() {
  [ -d "target/tools/$1/bin" ] && return
  local line="micromamba create --quiet --yes --prefix '$PWD/target/tools/$1' --channel conda-forge '$1${2:+=$2}'"
  echo "Installing $1 into target/tools"
  bash -c "$line" || give_up "Could not install $1, which needs micromamba (https://mamba.readthedocs.io)" "$line"
}

# test_on_other_servers ARGUMENTS...: runs the integration tests that they select on Redis 8, and then on Valkey.
test_on_other_servers() {
  local server
  for server in redis-server valkey-server; do
    server="$PWD/target/tools/$server/bin/$server"
    "$server" --version
    TEST_REDIS_SERVER="$server" cargo test --quiet --locked --workspace --test all -- "$@"
  done
}
