# Maven fetches a parent project from Maven Central.
. "${0%/*}/../../lib.sh"
under maven <<'END'
cat >pom.xml <<'POM'
<project>
  <modelVersion>4.0.0</modelVersion>
  <parent><groupId>example</groupId><artifactId>parent</artifactId><version>1</version></parent>
  <artifactId>mine</artifactId>
  <packaging>pom</packaging>
</project>
POM
MAVEN_OPTS=-XX:TieredStopAtLevel=1 mvn --batch-mode --strict-checksums validate 2>&1 | grep -oE 'BUILD .*|ERROR.*'
END
