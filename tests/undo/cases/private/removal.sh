# A private folder can be removed and made again, which leaves it empty and still private.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
export RUNTIME=agentvm-private
mkdir project
agent "$DEV"
inside 'mkdir -p node_modules/a/b; touch node_modules/.c
    rmdir node_modules 2>&1 | grep -o "not empty"; mkdir node_modules 2>&1 | grep -o "File exists"
    rm -rf node_modules; mkdir node_modules; touch node_modules/new; ls -A node_modules
    python3 -c "import shutil; shutil.rmtree(\"node_modules\")"; ls -A node_modules; stat -fc %T node_modules'
ls -A project
