function __winnow_candidates
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    $words[1] --complete $words[2..] "$current"
end

complete -c winnow -a '(__winnow_candidates)'
