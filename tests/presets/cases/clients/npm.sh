# npm installs and audits, and cannot publish.
. "${0%/*}/../../lib.sh"
under npm <<'END'
echo '{"name": "mine", "version": "1.0.0"}' >package.json
npm install demo | grep -o '1 low severity vulnerability'
node -e 'require("demo")'
npm audit | grep -o 'a flaw in demo'
npm view --registry https://registry.yarnpkg.com demo version
echo '//registry.npmjs.org/:_authToken=mine' >~/.npmrc
fails npm publish
END
