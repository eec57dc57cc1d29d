# What Kingfisher's rules leave out: credentials that only the words around them give away, and keys whose issuer it
# does not know. secret_scanner.py passes over the values that are code, words or placeholders.
rules:
  - id: rlmlog.assignment
    name: A value that is assigned to a credential's name
    pattern: |
      (?xi)
      (?:passw(?:or)?d|passphrase|_pass|_pwd|secret|token|credentials?
        |(?:api|access|secret|private|auth|signing|encryption|master|license|account)[_.-]?key(?:_base)?)
      (?:["']\]|:[\x20]str)?["']?(?:[\x20]?(?::=|=>|=|:)[\x20]?["'`]?|[\x20]{1,40}=[\x20]["']?|>|:\*\*[\x20]`?)
      ([a-z0-9+/_!@\#%^*~][a-z0-9+/_!@\#%^*~$?.=:|-]{7,})
  - id: rlmlog.assignment.2
    name: The value of a command's option that has a credential's name
    pattern: |
      (?xi)
      \s--(?:passw(?:or)?d|passphrase|(?:client-)?secret|token|api-?key)[\x20]["']?
      ([a-z0-9+/_!@\#%^*~][a-z0-9+/_!@\#%^*~$?.=:|-]{7,})
  - id: rlmlog.url-password
    name: A password in a URL that has an @ of its own
    pattern: '://[\w.-]{1,64}:([^\s/@]{1,64}@[^\s/]{1,64})@[\w.-]{3}'
  - id: rlmlog.authorization-header
    name: The credential in an Authorization header
    pattern: |
      (?xi)
      authorization["']?[\x20]?[:=,][\x20]?["']?(?:bearer|basic|token)[\x20]
      ([a-z0-9+/_~][a-z0-9+/_~.=|-]{11,})
  - id: rlmlog.sk-key
    name: A key in the form that most model APIs use
    pattern: '\b(sk-[A-Za-z0-9_-]{24,})'
  - id: rlmlog.aws-access-key-id
    name: An AWS key's id, even with no secret key beside it
    pattern: '\b(A[KS]IA[A-Z0-9]{16})\b'
