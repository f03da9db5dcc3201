// Reads the operations on one register as JSON, and prints Porcupine's verdict on whether they are
// linearizable: Ok, Illegal, or Unknown if it ran out of time.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

type operation struct {
	Op       string
	Outcome  string
	ID       string // the value that was read or written
	Expected string
	Start    float64 `json:"start_s"`
	End      float64 `json:"end_s"`
}

var register = porcupine.Model{
	Init: func() any { return "" },
	Step: func(state, input, _ any) (bool, any) {
		switch o := input.(operation); {
		case o.Op == "read":
			return state == o.ID, state
		case o.Outcome == "refused":
			return state != o.Expected, state
		default:
			return state == o.Expected, o.ID
		}
	},
}

func main() {
	var operations []operation
	if err := json.NewDecoder(os.Stdin).Decode(&operations); err != nil {
		log.Fatal(err)
	}
	var history []porcupine.Operation
	for _, o := range operations {
		history = append(history, porcupine.Operation{Input: o, Call: int64(o.Start * 1e9), Return: int64(o.End * 1e9)})
	}
	fmt.Print(porcupine.CheckOperationsTimeout(register, history, time.Minute))
}
