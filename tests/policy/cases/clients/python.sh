# The official Anthropic and OpenAI clients stream a reply, and a WebSocket is masked.
. "${0%/*}/../../lib.sh"
under clients
run "$CLIENTS" python3 -c '
import os, anthropic, openai, websockets.sync.client
key, question = os.environ["API_KEY"], [{"role": "user", "content": "hello"}]
client = anthropic.Anthropic(base_url="https://api.example.com", api_key=os.environ["TOKEN"])
with client.messages.stream(model="mock", max_tokens=9, messages=question) as stream:
    print(list(stream.text_stream))
client = openai.OpenAI(base_url="https://api.example.com/v1", api_key=os.environ["TOKEN"])
chunks = client.chat.completions.create(model="mock", messages=question, stream=True)
print([chunk.choices[0].delta.content for chunk in chunks])
with websockets.sync.client.connect("wss://api.example.com/socket", additional_headers={"x-api-key": key}) as socket:
    for word in "one", "two":
        socket.send(word)
        print(socket.recv())' | tr -s '*'
