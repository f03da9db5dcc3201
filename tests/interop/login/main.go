// login connects to the URL by each method in turn, with the files in a directory, and prints the
// account that each lands in.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/nats-io/nats.go"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	url := os.Args[1]
	must(0, os.Chdir(os.Args[2]))
	common := []nats.Option{nats.RootCAs("ca.pem"), nats.Timeout(20 * time.Second)}
	if os.Args[3] == "first" {
		common = append(common, nats.TLSHandshakeFirst())
	}
	for _, method := range []nats.Option{
		nats.Token("tk"),
		nats.UserInfo("plain", "pw"),
		nats.UserInfo("hashed", "pässword"),
		must(nats.NkeyOptionFromSeed("user.nk")),
		nats.ClientCert("device.pem", "device.key"),
	} {
		connection := must(nats.Connect(url, append(common, method)...))
		var info struct{ Data struct{ Account string } }
		reply := must(connection.Request("$SYS.REQ.USER.INFO", nil, 20*time.Second))
		must(0, json.Unmarshal(reply.Data, &info))
		fmt.Println(info.Data.Account)
		connection.Close()
	}
}
