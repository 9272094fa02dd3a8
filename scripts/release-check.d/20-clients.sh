#!/bin/bash
# The wheel and the npm package, installed outside the checkout, run the README's snippets.
source "$(dirname "$0")/../lib.sh"
[[ -d /usr/lib/python3/dist-packages/matplotlib ]] || skip "Debian's python3-matplotlib is not installed"

cargo build --locked --all-features
repo=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install -D "${CARGO_TARGET_DIR:-target}/debug/sandbox-supervisor" -t "$work/bin"
export PATH=$work/bin:$PATH HUMANWORK_SANDBOX_SUPERVISOR_SOCK=$work/none
unset SANDBOX_SUPERVISOR_BIN PYTHONPATH

# plots LANGUAGE CLIENT FILE COMMAND...: each page's first block in that language, saved as FILE, leaves a PNG.
plots() {
    local page
    for page in README.md docs/clients.md "clients/$2/README.md"; do
        awk -v start="\`\`\`$1" '$0 == start { on = 1; next } on && /^```/ { exit } on' "$repo/$page" >"$3"
        [[ -s $3 ]] || die "$page has no $1 snippet"
        rm -f plot.png
        "${@:4}"
        [[ $(head -c 4 plot.png | tail -c 3) == PNG ]] || die "the $1 snippet of $page left no plot"
    done
}

(cd clients/typescript && npm ci --no-audit --no-fund && npm pack --silent --pack-destination "$work")
python3 -m venv "$work/venv"
"$work/venv/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" clients/python
cd "$work"

venv/bin/pip install --quiet ./*.whl
plots python python snippet.py venv/bin/python snippet.py
mypy --strict --python-executable venv/bin/python snippet.py

echo '{"type": "module"}' >package.json
npm install --no-audit --no-fund ./*.tgz @types/node@20
plots ts typescript snippet.js node snippet.js
cp snippet.js snippet.ts
"$repo/clients/typescript/node_modules/.bin/tsc" --noEmit --strict --module nodenext --target es2022 snippet.ts
