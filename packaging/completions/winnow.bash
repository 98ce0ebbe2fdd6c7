# shellcheck shell=bash

_winnow() {
  mapfile -t COMPREPLY < <("${COMP_WORDS[0]}" --complete "${COMP_WORDS[@]:1:COMP_CWORD}")
}
complete -o default -F _winnow winnow
