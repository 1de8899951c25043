# Gradle fetches a plugin and a library, and its wrapper fetches a distribution, which is an empty one.
. "${0%/*}/../../lib.sh"
under gradle <<'END'
cat >settings.gradle <<'GRADLE'
buildscript {
    repositories { mavenCentral(); gradlePluginPortal() }
    dependencies { classpath 'example:plugin:1', 'example:demo:1' }
}
GRADLE
export JAVA_TOOL_OPTIONS+=' -XX:TieredStopAtLevel=1'
gradle --no-daemon --no-watch-fs wrapper >log 2>&1 || cat log
find ~/.gradle/caches/modules-2 -name '*.jar' -printf '%f\n' | sort
./gradlew >/dev/null 2>&1 || true
ls ~/.gradle/wrapper/dists/*/*/gradle-9.3.1/lib
END
