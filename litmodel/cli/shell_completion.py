"""litmodel --completion: a script that completes commands and flags in bash and zsh, without starting Python."""

_SCRIPT = """\
if [ -n "$ZSH_VERSION" ]; then autoload -U +X bashcompinit && bashcompinit; fi
_litmodel() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} choices=
  if [ "$COMP_CWORD" = 1 ]; then
    choices="{commands} --help --version"
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{cases}
    esac
  fi
  COMPREPLY=($(compgen -W "$choices" -- "$word"))
}}
complete -o default -F _litmodel litmodel"""


def script(flags: dict[str, list[str]]) -> str:
    """`flags` is by command. Anything else completes as a file name."""
    cases = "\n".join(f'      {command}) choices="{" ".join(names)}" ;;' for command, names in flags.items())
    return _SCRIPT.format(commands=" ".join(flags), cases=cases)
