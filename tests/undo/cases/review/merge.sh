# The patch is against the base. Text is merged with the owner's edits, and a conflict changes nothing.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project project/folder
for file in apart alike clash dropped edited folder/file; do seq 9 >project/$file; done
printf '\0\n1\n2\n3\n4\n5\n' >project/binary
agent "$BUSYBOX"
inside 'sed -i s/1/guest/ apart clash edited binary; sed -i s/5/both/ alike; rm -r dropped folder
    echo guest | tee added >clean'
sed -i s/9/owner/ project/{apart,dropped}
sed -i s/1/owner/ project/clash
sed -i s/5/both/ project/{alike,binary}
rm project/edited
echo owner | tee project/added >project/folder/new
chmod +x project/apart

reviewed
echo "the owner's lines in the patch: $(grep -c owner patch)"
named added alike apart binary clash clean dropped edited
cp -a project applied
git -C applied apply --include apart ../patch
xargs <applied/apart

before=$(fingerprint project)
accept
[[ $(fingerprint project) == "$before" ]]
discard added binary clash dropped edited
inside 'cat added; head -n 1 clash; tail -n 1 dropped; test ! -e edited'
accept
show apart alike clash clean folder/file folder/new
stat -c %a project/apart
changes
