#!/bin/bash
# The Python client agrees with the shared vectors.
source "$(dirname "$0")/../lib.sh"
cd clients/python
"$TOOLS/python/bin/python" -m unittest discover -s tests
