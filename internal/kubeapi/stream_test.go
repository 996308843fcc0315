package kubeapi

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"pgregory.net/rapid"
)

// encode is the API server's own encoder.
func encode(object runtime.Object) []byte {
	var wire bytes.Buffer
	if err := protobuf.NewSerializer(nil, nil).Encode(object, &wire); err != nil {
		panic(err)
	}
	return wire.Bytes()
}

func encodeEvent(kind string, object runtime.Object) []byte {
	event, err := (&metav1.WatchEvent{Type: kind, Object: runtime.RawExtension{Raw: encode(object)}}).Marshal()
	if err != nil {
		panic(err)
	}
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(event))), event...)
}

func TestListsReadAsTheyWereEncoded(t *testing.T) {
	anyPod := rapid.Custom(func(t *rapid.T) corev1.Pod {
		return corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Name: rapid.String().Draw(t, "name"), Namespace: "n", UID: "u", Generation: 7,
			CreationTimestamp: metav1.Unix(rapid.Int64Range(1, 1<<32).Draw(t, "created"), 0),
			Labels:            rapid.MapOf(rapid.String(), rapid.String()).Draw(t, "labels"),
		}}
	})
	rapid.Check(t, func(t *rapid.T) {
		pods := rapid.SliceOfN(anyPod, 0, 5).Draw(t, "pods")
		wire := encode(&corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: "42"}, Items: pods})
		seen := 0
		meta, err := readList(iotest.OneByteReader(bytes.NewReader(wire)), func(got Object) {
			want, labels := pods[seen], map[string]string{}
			for key, value := range got.Labels() {
				labels[string(key)] = string(value)
			}
			if got.Key() != "n/"+want.Name || got.UID() != "u" || !got.Created().Equal(want.CreationTimestamp.Time) || !maps.Equal(labels, want.Labels) {
				t.Fatalf("got %s, %s, %v; want %v", got.Key(), got.Created().Format(time.RFC3339), labels, want.ObjectMeta)
			}
			seen++
		})
		if err != nil || seen != len(pods) || meta.Text(listVersion) != "42" {
			t.Fatalf("read %d of %d pods at version %q: %v", seen, len(pods), meta.Text(listVersion), err)
		}

		// A list taken for complete when it isn't would prune live peers. Only
		// the envelope's two empty last fields may be missing.
		cut := rapid.IntRange(0, len(wire)-5).Draw(t, "cut")
		if _, err := readList(bytes.NewReader(wire[:cut]), func(Object) {}); err == nil {
			t.Fatalf("%d of %d bytes were taken for a whole list", cut, len(wire))
		}
	})
}

func TestFieldsLieWithinAnyBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		garbage := Message(rapid.SliceOf(rapid.Byte()).Draw(t, "garbage"))
		garbage.Int(1)
		for _, value := range garbage.Fields() {
			if !bytes.Contains(garbage, value) {
				t.Fatalf("%x is not in %x", value, garbage)
			}
		}
	})
}

func TestBadAnswersAreRefused(t *testing.T) {
	if _, err := readList(strings.NewReader("<html>a login page</html>"), nil); !errors.Is(err, errNotProtobuf) {
		t.Errorf("a web page: got %v", err)
	}
	if err := readEvents(strings.NewReader("\xff\xff\xff\xff"), nil); err == nil || !strings.Contains(err.Error(), "above the limit") {
		t.Errorf("an event of 4 GiB: got %v", err)
	}
}

func TestAWatchEndsWithTheServersStatus(t *testing.T) {
	wire := slices.Concat(
		encodeEvent("ADDED", &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a"}}),
		encodeEvent("ERROR", &metav1.Status{Code: 410, Message: "too old"}))
	var seen []string
	err := readEvents(bytes.NewReader(wire), func(event string, object Object) { seen = append(seen, event, object.Name()) })
	if StatusCode(err) != 410 || err.Error() != "too old" || !slices.Equal(seen, []string{"ADDED", "a"}) {
		t.Errorf("saw %v, then %v", seen, err)
	}
}

func TestJSONListsReadAsTheyWereEncoded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		list := corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: "42"}, Items: []corev1.Pod{}}
		var want, got []string
		for _, name := range rapid.SliceOfN(rapid.String(), 0, 5).Draw(t, "names") {
			list.Items, want = append(list.Items, corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}}), append(want, name)
		}
		wire, _ := json.Marshal(list) // A PodList always encodes.
		meta, err := readJSONList(iotest.OneByteReader(bytes.NewReader(wire)), func(object Object) { got = append(got, object.Name()) })
		if err != nil || !slices.Equal(got, want) || meta.Text(listVersion) != "42" {
			t.Fatalf("read %q of %q at version %q: %v", got, want, meta.Text(listVersion), err)
		}
		cut := rapid.IntRange(0, len(wire)-1).Draw(t, "cut")
		if _, err := readJSONList(bytes.NewReader(wire[:cut]), func(Object) {}); err == nil {
			t.Fatalf("%d of %d bytes were taken for a whole list", cut, len(wire))
		}
	})
}
