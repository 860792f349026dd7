#!/bin/sh
# Several machines, named in a host file or a comma-separated list:
#
#   launch/hosts.sh hosts.txt examples/train.py
#   launch/hosts.sh node1:4,node2:4 --log-dir logs examples/train.py
#
# Each needs ssh without a password, and this Python and this folder at the same paths.
# PYTHON names the interpreter that has syncnorm installed.
if [ $# -lt 2 ]; then
    echo "usage: $0 HOSTFILE|HOST,HOST... [launch options] SCRIPT [ARGS]..." >&2
    exit 2
fi
hosts=$1
shift
# A single bare word is taken for a file, so that a mistyped file name never goes to ssh.
case $hosts in
    *[,:]*) [ -e "$hosts" ] && option=--hostfile || option=--hosts ;;
    *) option=--hostfile ;;
esac
exec "${PYTHON:-python3}" -m syncnorm launch "$option=$hosts" "$@"
