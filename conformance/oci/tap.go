// Package tap writes the Test Anything Protocol. The validation programs import a library for that
// which Debian does not carry; this has the calls that they make.
package tap

import (
	"encoding/json"
	"fmt"
	"strings"
)

// T numbers the results of one program.
type T struct {
	count  *int
	suffix string
}

func New() *T { return &T{count: new(int)} }

// Todo returns a T whose failures are expected.
func (t *T) Todo() *T { return &T{count: t.count, suffix: " # TODO"} }

func (t *T) Header(planned int) {
	if planned > 0 {
		fmt.Printf("1..%d\n", planned)
	}
}

func (t *T) AutoPlan() { fmt.Printf("1..%d\n", *t.count) }

func (t *T) Ok(passed bool, description string) {
	*t.count++
	verdict := "ok"
	if !passed {
		verdict = "not ok"
	}
	fmt.Printf("%s %d - %s%s\n", verdict, *t.count, description, t.suffix)
}

func (t *T) Pass(description string) { t.Ok(true, description) }
func (t *T) Fail(description string) { t.Ok(false, description) }

func (t *T) Skip(results int, description string) {
	for ; results > 0; results-- {
		t.Ok(true, "# SKIP "+description)
	}
}

func (t *T) Diagnostic(text string) { fmt.Println("# " + strings.ReplaceAll(text, "\n", "\n# ")) }

func (t *T) Diagnosticf(format string, values ...any) { t.Diagnostic(fmt.Sprintf(format, values...)) }

// YAML writes JSON, which is YAML too.
func (t *T) YAML(value any) error {
	text, err := json.Marshal(value)
	if err == nil {
		fmt.Printf("  ---\n  %s\n  ...\n", text)
	}
	return err
}
