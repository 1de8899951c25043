# A Compose project comes up: a web service, and PostgreSQL reached by name behind a health check.
mkdir -p www/cgi-bin
cat >www/cgi-bin/answer <<'END'
#!/bin/sh
printf 'Content-Type: text/plain\n\n'
/usr/lib/postgresql/15/bin/psql -h db -U postgres -Atc "create table t as select 6 * 7 as n" -c "select 'the database says ' || n from t" -q
END
chmod +x www/cgi-bin/answer
echo "host all all all trust" >hba.conf
chmod -R a+rX www hba.conf
cat >compose.yaml <<END
services:
  db:
    image: $SERVICES
    runtime: $RUNTIME
    user: postgres
    volumes: ["data:/var/lib/postgresql", "./hba.conf:/hba.conf:ro"]
    command: >
      /usr/lib/postgresql/15/bin/postgres -h * -k /tmp -p 5432 -c hba_file=/hba.conf -c ssl=off
      -c config_file=/etc/postgresql/15/main/postgresql.conf -c external_pid_file=/tmp/pid
    healthcheck:
      test: /usr/lib/postgresql/15/bin/pg_isready -h localhost
      interval: 2s
      timeout: $((20 * SLOW))s
      retries: $((30 * SLOW))
  web:
    image: $SERVICES
    runtime: $RUNTIME
    command: busybox httpd -f -h /www
    volumes: ["./www:/www:ro"]
    ports: ["127.0.0.1::80"]
    depends_on:
      db: {condition: service_healthy}
volumes:
  data:
END
compose() { docker-compose --project-name "$TAG" "$@"; }
trap 'compose logs >&2; compose down --volumes --timeout 0 >&2' EXIT
compose up --detach >&2
web=$(compose ps --quiet web)
[[ $(inspect "$web" .HostConfig.Runtime) == "$RUNTIME" ]]
await listening "$web" 80
curl -fsS "http://$(compose port web 80)/cgi-bin/answer"
