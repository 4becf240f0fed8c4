"""Shell completion. The scripts are small, and ask `covey completion words` for the candidates."""

import shlex
from collections.abc import Iterable

from ...protocol.errors import CoveyError, UsageError
from ..blocking import Cluster
from ..steps import ask
from .main import COMMANDS, load
from .parsing import Arguments, command

_PATIENCE_S = 1.0
_SCRIPTS = {
    "bash": """\
_covey() {
    mapfile -t COMPREPLY < <(covey completion words "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -o bashdefault -F _covey covey
""",
    "zsh": """\
#compdef covey
_covey() {
    local -a found
    found=(${(f)"$(covey completion words "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _default; fi
}
if [[ $funcstack[1] == _covey ]]; then _covey; else compdef _covey covey; fi
""",
    "fish": """\
function __covey_words
    set -l before (commandline -opc)
    set -e before[1]
    set -l current (commandline -ct)
    set -l found (covey completion words $before "$current" 2>/dev/null)
    if set -q found[1]; string join \\n -- $found; else; __fish_complete_path "$current"; end
end
complete -c covey -f -a '(__covey_words)'
""",
}


def _from_cluster(request: dict[str, object], key: str) -> list[str]:
    with Cluster() as cluster:
        return [str(row[key]) for row in cluster.drive(ask(request, _PATIENCE_S))]


def _values(slot: str, name: str) -> Iterable[str]:
    slot = slot.lstrip("[")
    if slot.startswith("JOB"):
        which = "unfinished" if name in ("cancel", "hold", "release") else "all"
        return _from_cluster({"op": "jobs", "which": which, "newest": True, "limit": 200}, "id")
    if slot.startswith("NODE"):
        return _from_cluster({"op": "nodes"}, "name")
    if name == "help":
        return COMMANDS
    return slot.rstrip("]").split("|") if "|" in slot else ()


def candidates(words: list[str]) -> Iterable[str]:
    """For the last of the words after `covey`. None leaves it to the shell, which offers files."""
    if len(words) < 2:
        return COMMANDS
    name, *before, current = words
    found = load(name)
    operands = 0
    rest = iter(before)
    for word in rest:
        option = found.by_flag.get(word)
        if option and option.value and next(rest, None) is None:
            return option.choices or _values("NODE" if word in ("--node", "--prefer") else option.value, name)
        if word == "--" or not word.startswith("-"):
            if "COMMAND" in found.operands:
                return ()
            operands += 1
    if current.startswith("-"):
        return [*(option.flags[-1] for option in found.options), "--help"]
    slots = found.operands.split()
    if operands < len(slots) or found.operands.endswith("..."):
        return _values(slots[min(operands, len(slots) - 1)], name)
    return ()


@command(
    "bash|zsh|fish",
    examples="""
    covey completion bash > ~/.local/share/bash-completion/completions/covey
    source <(covey completion zsh)
    covey completion fish > ~/.config/fish/completions/covey.fish
    """,
)
def completion(arguments: Arguments) -> None:
    """It completes commands, options, job ids and node names."""
    if arguments.words[0] not in _SCRIPTS:
        raise UsageError(f"completion takes bash, zsh or fish, not '{arguments.words[0]}'")
    print(_SCRIPTS[arguments.words[0]], end="")


def print_candidates(words: list[str]) -> int:
    try:
        found = candidates(words)
    except CoveyError:
        return 1
    current = words[-1] if words else ""
    # The shell pastes a candidate into the command line, so only plain words are offered.
    plain = (word for word in found if word.startswith(current) and shlex.quote(word) == word)
    print(*plain, sep="\n", end="")
    return 0
