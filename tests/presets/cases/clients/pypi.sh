# pip and uv install, and uv cannot publish.
. "${0%/*}/../../lib.sh"
under pypi <<'END'
pip download --quiet demo
uv pip install --quiet --target by-uv demo
PYTHONPATH=by-uv python -m demo
export UV_HTTP_RETRIES=0
fails uv publish --token mine demo-1.0-py3-none-any.whl
END
