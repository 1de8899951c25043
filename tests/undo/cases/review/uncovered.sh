# Every writable folder is under review, also one that no entry of `review` names.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir app here
echo precious | tee app/file >here/file
data=$(volume data)
stored=$(engine volume inspect --format '{{.Mountpoint}}' "$data")
echo precious >"$stored/file"
quiet idle --name "$TAG" -v "$PWD/app:/app" -v "$PWD/here:$PWD/here" -v "$data:/workspce" "$BUSYBOX"
inside "rm /app/file $PWD/here/file /workspce/file"
cat app/file here/file "$stored/file" 2>&1 || true
changes | sed "s|${PWD#/}|PWD|"
accept /app/file
discard /workspce
find app here -type f
inside 'cat /workspce/file'
