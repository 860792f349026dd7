#!/bin/sh
# One machine, one rank per GPU. Options of `syncnorm launch` may come before the script:
#
#   launch/local.sh examples/train.py
#   launch/local.sh -n 2 examples/train.py --epochs 20
#
# PYTHON names the interpreter that has syncnorm installed.
exec "${PYTHON:-python3}" -m syncnorm launch "$@"
