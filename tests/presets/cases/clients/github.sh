# git clones and pushes, and gh lists pull requests and downloads a release, with a token that stays outside.
. "${0%/*}/../../lib.sh"
git init --quiet --bare --initial-branch main "$MOCKS/github.com/owner/demo.git"
under github <<'END'
git clone --quiet "https://git:$GH_TOKEN@github.com/owner/demo.git" . 2>/dev/null
git -c user.name=a -c user.email=a@example.com commit --quiet --allow-empty --message "from inside"
git push --quiet origin HEAD:main
gh pr list --json number,title
gh release download --pattern asset --output -
gh release download --archive tar.gz --output - | tar -xzO
gh api https://raw.githubusercontent.com/owner/demo/main/README
END
git -C "$MOCKS/github.com/owner/demo.git" log --format=%s
