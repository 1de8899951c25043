# git clones and pushes, and glab lists merge requests, with a token that stays outside.
. "${0%/*}/../../lib.sh"
git init --quiet --bare --initial-branch main "$MOCKS/gitlab.com/owner/demo.git"
under gitlab <<'END'
git clone --quiet "https://git:$GITLAB_TOKEN@gitlab.com/owner/demo.git" . 2>/dev/null
git -c user.name=a -c user.email=a@example.com commit --quiet --allow-empty --message "from inside"
git push --quiet origin HEAD:main
glab mr list --repo owner/demo --output json | grep -o '"title":"[^"]*"'
END
git -C "$MOCKS/gitlab.com/owner/demo.git" log --format=%s
