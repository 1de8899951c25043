# Several threads use a file, a link and a folder that the host keeps replacing, and a file that comes and goes.
mkdir one two
echo 1 | tee file one/file >two/file
ln -s one link
c=$(start -v "$PWD:/work" -w /work "$DEV" python3 -uc '
import os, threading
errors = set()
def use():
    while not os.path.exists("done"):
        try:
            os.chmod("file", 0o644)
            os.listxattr("file")
            os.readlink("link")
            os.listdir("one")
            os.close(os.open("fleeting", os.O_WRONLY | os.O_CREAT))
            for path in "file", "link/file", "two/file":
                os.stat(path)
                with open(path) as file:
                    int(file.read())
        except (OSError, ValueError) as error:
            errors.add(str(error))
threads = [threading.Thread(target=use) for _ in range(3)]
for thread in threads:
    thread.start()
print("ready")
for thread in threads:
    thread.join()
print(*sorted(errors) or ["no errors"], sep="\n")')
await logged "$c" ready
python3 -c '
import ctypes, os, pathlib, time
AT_FDCWD, RENAME_EXCHANGE = -100, 2
for number in range(2000):
    pathlib.Path("next").write_text(str(number))
    os.rename("next", "file")
    os.symlink(["one", "two"][number % 2], "next")
    os.rename("next", "link")
    assert ctypes.CDLL(None).renameat2(AT_FDCWD, b"one", AT_FDCWD, b"two", RENAME_EXCHANGE) == 0
    pathlib.Path("fleeting").unlink(missing_ok=True) if number % 2 else open("fleeting", "a").close()
    time.sleep(0.001)'
touch "done"
quiet engine wait "$c"
engine logs "$c" 2>&1 | grep -vx ready
